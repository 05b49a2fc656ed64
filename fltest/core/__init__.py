"""Public import paths. What they name is in `fltest.config`."""
