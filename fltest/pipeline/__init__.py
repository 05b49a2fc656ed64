"""What the Snakefile imports, starting Snakemake, and starting a cell."""
