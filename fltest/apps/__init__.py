"""Judging a user's own app, whatever its framework: its rounds, its strategy and its clients. See docs/apps.md."""
