from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"


rule all:
    """Print the verdict. With no output it runs every time, so a cached FAIL still exits 1."""
    input:
        started=STARTED,
        results=requested_files,
    log:
        "results/logs/verdict.log",
    localrule: True
    run:
        reporter.conclude(log[0])


include: "workflow/rules/start.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"


onstart:
    trainer.stop_on_signals()


onerror:
    reporter.report_after_error(interrupted=trainer.interrupted)
