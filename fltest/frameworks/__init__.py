"""Adapters: only transport and aggregation. Each has `run(federation)`."""
