"""APPFL."""
