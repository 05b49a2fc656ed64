"""Configs, specs and stored records. Nothing here imports torch or a framework."""
