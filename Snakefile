from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"


# No output, so it runs every time: a cached FAIL still exits 1, and the reports are kept.
rule all:
    input:
        session.inputs.targets,
    localrule: True
    run:
        session.conclude()


include: "workflow/rules/data.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"


onstart:
    session.start()


onerror:
    session.report_after_error()
