rule prepare_data:
    """Turn a dataset into arrays that cells memory-map. Local, so that compute nodes need no network."""
    input:
        damaged=request_unless_data_is_intact,
    output:
        arrays=expand("results/data/{{dataset}}/{array}.npy", array=ARRAYS),
        checksums=f"results/data/{{dataset}}/{CHECKSUMS_FILE}",
    log:
        "results/data/{dataset}/error.log",
    localrule: True
    params:
        script=os.path.join(workflow.basedir, "workflow", "scripts", "prepare_data.py"),
        source=lambda wildcards: targets.data_source(wildcards.dataset),
    run:
        # Not `script:`, which does not quote the interpreter's path.
        shell("{sys.executable:q} {params.script:q} {params.source:q} {log:q}")
