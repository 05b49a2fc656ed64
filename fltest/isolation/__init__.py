"""Keeping a user's code from changing the user's files, and a replay from reaching a service. See docs/safety.md.

The kernel enforces both. This guards against what ordinary programs do, and not against code that sets out to escape.
"""
