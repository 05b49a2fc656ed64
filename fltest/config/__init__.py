"""Configs: their knobs, their loading, and their expansion into specs. Imports no torch and no framework."""
