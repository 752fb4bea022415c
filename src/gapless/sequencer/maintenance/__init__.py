"""Takes out of the store what is no longer needed or wanted: pruning, packing and erasure."""
