"""Whether an aggregate is what its definition gives, and if not, which mistake gives it."""
