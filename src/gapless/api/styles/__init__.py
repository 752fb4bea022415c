"""The ways to ask what has changed. Each is a thin layer over the same reads of the store."""
