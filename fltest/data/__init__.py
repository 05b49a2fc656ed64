"""Datasets and hub models: what a plan needs to know of them, and the arrays that cells read."""
