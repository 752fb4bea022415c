"""What `init`, `check`, `install`, `explain` and `erase` do, as library calls. `cli/` only parses and prints."""
