"""What `init`, `check`, `install` and `erase` do, as library calls. `cli/` only parses their options and prints."""
