# `stem` is the output folder and the config's name. `touch` makes the stand-ins; see RuleInputs._stem.
rule check:
    input:
        session.inputs.cells_of_report,
    output:
        report(touch("{stem}_{kind,run|differential|determinism|metamorphic}.json"), category="Checks"),
    localrule: True
    run:
        session.write_report(wildcards.kind)


rule pages:
    input:
        session.inputs.reports,
    output:
        html=report(touch("{stem}.html"), category="Report"),
        csv=report(touch("{stem}.csv"), category="Exports"),
        junit=report(touch("{stem}.junit.xml"), category="Exports"),
    localrule: True
    run:
        session.write_pages()


rule metamorphic:
    input:
        session.inputs.metamorphic_report,
    localrule: True
    run:
        session.conclude()
