"""`python -m fltest.pipeline.snakemake_main ARGUMENTS…` is Snakemake's own command, which starts sooner this way."""

from fltest._base.importing import importing

if __name__ == "__main__":
    with importing():
        from snakemake.cli import main

    main()
