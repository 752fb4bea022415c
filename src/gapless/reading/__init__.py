"""What the styles share in reading a table: pages for one owner or many, and the checks of checkpoints and filters."""
