"""Gapless beside its peers, on the same rows and the same machine. docs/performance.md gives the method."""
