# A cell reads only the spec.json in its folder, so editing the config cannot reach a queued job.
rule train:
    input:
        data=ancient(session.data_of),
        outdated=session.damaged(repeat=False),
    output:
        metrics="results/cells/{cell}/metrics.json",
    log:
        "results/cells/{cell}/cell.log",
    threads: session.resource("threads")
    resources:
        mem_mb=session.resource("mem_mb"),
        runtime=session.resource("runtime"),
        gpu=session.resource("gpu"),
        simulators=session.resource("simulators"),
    run:
        session.train(output.metrics)


use rule train as repeat with:
    input:
        data=ancient(session.data_of),
        outdated=session.damaged(repeat=True),
    output:
        metrics="results/repeats/{cell}/metrics.json",
    log:
        "results/repeats/{cell}/cell.log",
