"""What a federation did, in a folder or in memory, and the public way to record that. See docs/traces.md."""
