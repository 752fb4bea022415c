"""What the styles share in reading a table: the checks of a checkpoint, and of a filter."""
