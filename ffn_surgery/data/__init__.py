"""Sources of rows, and how they become token windows."""
