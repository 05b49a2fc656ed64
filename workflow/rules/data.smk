from fltest.config.datasets import ARRAYS


# Local, so that compute nodes need no network.
rule prepare_data:
    output:
        expand("results/data/{{dataset}}/{array}.npy", array=ARRAYS),
    log:
        "results/data/{dataset}/error.log",
    localrule: True
    params:
        command=session.inputs.data_command,
    shell:
        "{params.command:q} {log:q}"
