"""Checks as pure functions: records in, outcomes out."""
