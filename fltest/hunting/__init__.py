"""Hunting with synthetic rounds, inside a cell: generate, judge, shrink, and write a reproducer."""
