"""`audit`: judge a trace that a Recorder or `--keep-trace` wrote."""

import os
from argparse import Namespace
from pathlib import Path

from pydantic import ValidationError

from fltest._base.errors import ConfigError
from fltest._base.files import check_writable, write_atomically
from fltest.audit.outcomes import audit_outcomes
from fltest.audit.recorded import audit_trace
from fltest.config.choices import StrategyChoice
from fltest.config.labels import show
from fltest.config.problems import field_problems
from fltest.config.yamlfile import read_yaml_value
from fltest.records.reports import PAGES, Report, now, summarise
from fltest.records.stored import with_checksum
from fltest.reporting.files import write_pages
from fltest.reporting.overview import Overview
from fltest.reporting.terminal import make_console, print_overview, say
from fltest.testing.causes import group_causes
from fltest.testing.verdict import passes
from fltest.trace.reader import Trace


def audit(arguments: Namespace) -> int:
    """Write the report and the pages, and print the verdict."""
    strategy, folder = _strategy(arguments.strategy), Path(arguments.folder)
    name = Path(os.path.normpath(folder.absolute())).name
    stem = str(Path(arguments.output, name))
    report_file = Path(f"{stem}_audit.json")
    if report_file.exists():  # no old PASS outlives a trace that cannot be read
        for file in (report_file, *(Path(stem + suffix) for suffix in PAGES)):
            file.unlink(missing_ok=True)
    trace = Trace(folder)
    check_writable(Path(arguments.output))
    runs = [audit_trace(trace, strategy.definition(str(Path.cwd())), name, {"strategy": strategy.written()})]
    outcomes = audit_outcomes(runs, lambda params: f"against {show(params['strategy'])}")
    report = Report(
        title=f"{name}: audit",
        timestamp=now(),
        kind="audit",
        experiment=runs[0].run_id,
        summary=summarise(outcomes),
        outcomes=outcomes,
        causes=group_causes(outcomes, runs),
        runs=runs,
    )
    write_atomically(report_file, with_checksum(report))
    overview, console = Overview([report]), make_console()
    write_pages(name, overview, stem)
    print_overview(console, overview)
    say(console, f"report: {stem}.html")
    return 0 if passes(outcomes, strict=arguments.strict) else 1


def _strategy(text: str) -> StrategyChoice:
    value = read_yaml_value(text, "--strategy")
    try:
        return StrategyChoice.model_validate(value)
    except ValidationError as error:
        raise ConfigError("--strategy", *field_problems(error, value)) from None
