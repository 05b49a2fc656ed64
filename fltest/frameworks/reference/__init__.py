"""The reference: a plain loop around FLTest's formula."""
