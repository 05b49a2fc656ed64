"""A spec file in, a metrics file out. Runs without Snakemake, so also in another environment."""
