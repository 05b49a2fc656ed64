from pathlib import Path

from fltest.training.prepare import prepare_or_explain

name, source = snakemake.params.source
prepare_or_explain(name, Path(source), Path(snakemake.log[0]))
