"""Taking a failure to a minimal config that fails in the same way."""
