"""API keys: their settings, their storage, and the ways to manage them."""
