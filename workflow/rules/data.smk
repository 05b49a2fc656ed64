rule prepare_data:
    """Turn a dataset into arrays that cells memory-map. Local, so that compute nodes need no network."""
    output:
        expand("results/data/{{dataset}}/{array}.npy", array=ARRAYS),
    log:
        "results/data/{dataset}/error.log",
    localrule: True
    params:
        script=os.path.join(workflow.basedir, "workflow", "scripts", "prepare_data.py"),
        name_and_source=lambda wildcards: targets.data_source(wildcards.dataset),
    run:
        # Not `script:`, which does not quote the interpreter's path.
        shell("{sys.executable:q} {params.script:q} {params.name_and_source:q} {log:q}")
