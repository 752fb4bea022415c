"""The torture test. `run.py` tells the story, and `checkers.py` says what counts as a failure."""
