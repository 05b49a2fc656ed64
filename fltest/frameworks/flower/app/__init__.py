"""A user's Flower app, run unchanged in one process."""
