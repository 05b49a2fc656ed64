rule start:
    """Write results/cells/<cell>/spec.json for each cell to train, and delete the reports that they outdate."""
    input:
        requested=this_request,
    output:
        touch(STARTED),
    log:
        "results/logs/start.log",
    priority: 1
    localrule: True
    run:
        session.start(log[0])
