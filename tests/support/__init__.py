"""Real databases, processes and HTTP clients for the tests."""
