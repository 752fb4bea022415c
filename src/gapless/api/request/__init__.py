"""The steps that every request takes, from its route to its log line. Start at `pipeline`."""
