"""What each `fltest` command does. Each takes the parsed arguments and returns the exit status."""
