# `touch` makes the stand-ins for a name that Snakemake cannot track; see Targets.report_stem.
rule check:
    """Run one check on its cells' records."""
    input:
        cells=cells_of_report,
        started=start_unless_report_is_current,
    output:
        report(touch(f"{REPORT}_{{kind}}.json"), category="Checks"),
    log:
        "results/logs/check_{kind}.log",
    localrule: True
    run:
        reporter.write_report(wildcards.kind, log[0])


rule pages:
    """Render all the JSON reports."""
    input:
        reports=json_reports,
        started=start_unless_pages_exist,
    output:
        html=report(touch(targets.page(".html")), category="Report"),
        csv=report(touch(targets.page(".csv")), category="Exports"),
        junit=report(touch(targets.page(".junit.xml")), category="Exports"),
        summary=report(touch(targets.page(".summary.csv")), category="Exports"),
    log:
        "results/logs/pages.log",
    localrule: True
    run:
        reporter.write_pages(log[0])


rule metamorphic:
    """As `all`, for the metamorphic relations alone."""
    input:
        started=STARTED,
        report=metamorphic_report,
    log:
        "results/logs/verdict.log",
    localrule: True
    run:
        reporter.conclude(log[0])
