rule train:
    """Train and audit one cell from the spec.json in its folder, so editing the config cannot reach a queued job."""
    input:
        data=prepared_data,
        spec_written=start_unless_cached,
    output:
        metrics="results/cells/{cell}/metrics.json",
    log:
        "results/cells/{cell}/cell.log",
    conda:
        conda_file_of_cell
    threads: cell_resource("threads")
    resources:
        mem_mb=cell_resource("mem_mb"),
        runtime=cell_resource("runtime"),
        gpu=cell_resource("gpu"),
        simulators=cell_resource("simulators"),
    run:
        trainer.train(output.metrics, log[0], conda_env)


# The same cell again, in a new interpreter with another hash seed.
use rule train as repeat with:
    input:
        data=partial(prepared_data, repeat=True),
        spec_written=partial(start_unless_cached, repeat=True),
    output:
        metrics="results/repeats/{cell}/metrics.json",
    log:
        "results/repeats/{cell}/cell.log",
