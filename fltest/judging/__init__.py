"""Running the checks on a trace, and turning what they found into a report's outcomes."""
