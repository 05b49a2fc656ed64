# Snakemake picks this profile up by itself, also beside any --profile.
keep-going: true # a crashed cell does not stop the others
rerun-incomplete: true # the same command resumes a run that was killed
rerun-triggers: [mtime] # folders are named by content
force-use-threads: true # `run:` jobs start from this process, so cells fork from one warm server
scheduler: greedy
scheduler-subsample: 16 # keeps the cost of choosing a job level as the grid grows
