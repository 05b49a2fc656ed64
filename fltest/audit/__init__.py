"""One round's evidence against the formula, and the diagnosis. NumPy only."""
