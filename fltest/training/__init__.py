"""Data, models, local training and evaluation: shared by every backend."""
