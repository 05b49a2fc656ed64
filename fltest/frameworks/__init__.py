"""One folder for each framework: a descriptor, and adapters that are only transport and aggregation."""
