"""What the styles share in reading a table."""
