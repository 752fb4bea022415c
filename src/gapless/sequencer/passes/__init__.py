"""One pass over one table: `table.py` locks it, `publishing.py` reads it, and `diff.py` writes what differs."""
