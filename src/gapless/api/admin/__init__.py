"""Routes about the API itself: discovery, OpenAPI, keys, the console and the metrics."""
