"""Routes about the API itself: discovery, OpenAPI, the console and the metrics."""
