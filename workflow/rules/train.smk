# A cell reads only the spec.json in its folder, so editing the config cannot reach a queued job.
rule train:
    input:
        session.inputs.of_cell(repeat=False),
    output:
        metrics="results/cells/{cell}/metrics.json",
    log:
        "results/cells/{cell}/cell.log",
    threads: session.inputs.resource("threads")
    resources:
        mem_mb=session.inputs.resource("mem_mb"),
        runtime=session.inputs.resource("runtime"),
        gpu=session.inputs.resource("gpu"),
        simulators=session.inputs.resource("simulators"),
    run:
        session.train(output.metrics)


use rule train as repeat with:
    input:
        session.inputs.of_cell(repeat=True),
    output:
        metrics="results/repeats/{cell}/metrics.json",
    log:
        "results/repeats/{cell}/cell.log",
