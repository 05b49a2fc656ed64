"""fluke."""
