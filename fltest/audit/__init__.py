"""A trace against a definition: the checks, and the diagnosis. Imports no torch, no framework and no spec."""
