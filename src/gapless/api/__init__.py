"""HTTP. A request is authenticated and counted in `app`, then parsed, read and answered in its style's module."""
