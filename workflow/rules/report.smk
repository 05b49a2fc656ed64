# `stem` is the output folder and the config's name. As a wildcard's value, a user's text is never a pattern.
rule check:
    input:
        session.report_inputs,
    output:
        report("{stem}_{kind,run|differential|determinism|metamorphic}.json", category="Checks"),
    localrule: True
    run:
        session.write_report(wildcards.kind)


rule pages:
    input:
        session.reports,
    output:
        html=report("{stem}.html", category="Report"),
        csv=report("{stem}.csv", category="Exports"),
        junit=report("{stem}.junit.xml", category="Exports"),
    localrule: True
    run:
        session.write_pages()


rule metamorphic:
    input:
        session.metamorphic_report,
    localrule: True
    run:
        session.conclude()
