"""What a federation did, on disk: the format, its writer and its reader. See docs/traces.md."""
