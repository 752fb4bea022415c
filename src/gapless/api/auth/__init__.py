"""Who is calling: API keys and tokens, and their rate limits."""
