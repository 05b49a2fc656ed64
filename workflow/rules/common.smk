from fltest.pipeline.session import Session

# Reads and checks the config itself: Snakemake's `configfile:` would merge the default under the user's.
session = Session(workflow)


wildcard_constraints:
    cell="[0-9a-f]+-[0-9a-f]+",
    dataset="[^/]+",


# An input of whatever must be made again though its file is there: a damaged record, another config's report.
rule outdated:
    output:
        temp(touch(session.outdated_marker)),
    localrule: True
