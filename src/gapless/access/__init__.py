"""API keys, and the one decision of who may read what."""
