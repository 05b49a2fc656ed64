# Snakemake picks this profile up by itself, also beside any --profile.
keep-going: true # a crashed cell does not stop the others
rerun-triggers: [mtime] # folders are named by content
force-use-threads: true # `run:` jobs start from this process, so cells fork from one warm server
nolock: true # FLTest's own lock dies with its process, and Snakemake's does not
ignore-incomplete: true # every output is written atomically
scheduler: greedy
scheduler-subsample: 16 # keeps the cost of choosing a job level as the grid grows
quiet: [rules, host]
