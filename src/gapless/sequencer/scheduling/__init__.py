"""When passes run, and how far each table is known to be complete. docs/code-map.md explains it, file by file."""
