from fltest.pipeline.session import Session

# Reads and checks the config itself: Snakemake's `configfile:` would merge the default under the user's.
session = Session(workflow)


wildcard_constraints:
    cell="[0-9a-f]+-[0-9a-f]+",
    dataset="[^/]+",
