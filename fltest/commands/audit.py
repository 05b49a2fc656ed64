"""`audit`: judge a user's own app, or a trace that a Recorder or `--keep-trace` wrote."""

import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from fltest._base.errors import CannotRunError, ConfigError, FLTestError
from fltest._base.files import check_writable
from fltest.audit.outcomes import audit_outcomes, check_outcomes
from fltest.audit.recorded import audit_trace
from fltest.commands.flags import strategy_flag
from fltest.config.apps import app_name, describe_app
from fltest.config.labels import Labeller, show
from fltest.config.loading import config_from_data
from fltest.pipeline.judge import Judge
from fltest.pipeline.launcher import Launcher, describe_status
from fltest.pipeline.plan import Plan
from fltest.records.cells import LOG_FILE, move_results
from fltest.records.reports import Outcome, Report, RunResult, now, summarise
from fltest.records.stored import with_checksum
from fltest.reporting.folder import PAGES_GROUP, ReportFolder, subject_of
from fltest.reporting.overview import Overview
from fltest.reporting.terminal import make_console, print_overview, say
from fltest.testing.causes import group_causes
from fltest.testing.known import label_known
from fltest.testing.verdict import passes
from fltest.trace.format import HEADER_FILE, INITIAL_FILE, ROUND_PREFIX
from fltest.trace.reader import Trace

ATTEMPT_FOLDER = "attempt"  # holds the cell while it runs, or if it could not
# The flags that only an app takes, and their keys in a config.
_APP_FLAGS = {"nodes": "num_clients", "rounds": "num_rounds", "python": "python", "timeout": "timeout", "seed": "seed"}


def audit(arguments: Namespace) -> int:
    """Write the report and the pages, and print the verdict."""
    folder, name, output = Path(arguments.folder), app_name(arguments.folder, ""), Path(arguments.output)
    if any(any(folder.glob(pattern)) for pattern in (HEADER_FILE, INITIAL_FILE, f"{ROUND_PREFIX}*/client_*")):
        run, outcomes = _audit_trace(arguments, name)
        reports = _reports_of(output, name, subject_of("trace", folder, output))
    else:
        plan = _plan_app(arguments)
        reports = _reports_of(output, name, subject_of("app", describe_app(arguments.folder, "").entry, output))
        run, outcomes = _audit_app(plan, reports.audit_folder())
    report = Report(
        title=f"{name}: audit",
        timestamp=now(),
        kind="audit",
        experiment=run.run_id,
        command=arguments.words,
        summary=summarise(outcomes),
        outcomes=outcomes,
        causes=group_causes(outcomes, [run]),
        runs=[run],
    )
    reports.withdraw(PAGES_GROUP)
    reports.write(Path(f"{reports.stem}_audit.json"), with_checksum(report), "audit")
    overview, console = Overview([report]), make_console()
    from fltest.reporting.files import write_pages  # here, so that a refusal does not pay for it

    write_pages(name, overview, reports)
    print_overview(console, overview)
    say(console, f"report: {reports.page('.html')}")
    return 0 if passes(outcomes, strict=arguments.strict) else 1


def _reports_of(output: Path, name: str, subject: str) -> ReportFolder:
    reports = ReportFolder(output, name, subject)
    for notice in reports.notices():
        print(notice, file=sys.stderr)
    return reports


def _audit_trace(arguments: Namespace, name: str) -> tuple[RunResult, list[Outcome]]:
    if given := [flag for flag in (*_APP_FLAGS, "run_config", "keep_trace") if getattr(arguments, flag)]:
        raise FLTestError(f"--{given[0].replace('_', '-')} is for an app, and {arguments.folder} is a recorded trace")
    strategy, trace = (
        strategy_flag("fedavg" if arguments.strategy is None else arguments.strategy),
        Trace(Path(arguments.folder)),
    )
    check_writable(Path(arguments.output))
    run = audit_trace(trace, strategy.definition(str(Path.cwd())), name, {"strategy": strategy.written()})
    return run, audit_outcomes([run], lambda params: f"against {show(params['strategy'])}")


def _plan_app(arguments: Namespace) -> Plan:
    entry: dict[str, Any] = {key: getattr(arguments, flag) for flag, key in _APP_FLAGS.items()}
    entry |= {"app": arguments.folder, "run_config": _run_config(arguments.run_config or [])}
    entry["strategy"] = None if arguments.strategy is None else strategy_flag(arguments.strategy).written()
    if arguments.python and "/" not in arguments.python:  # a release stays as it is
        entry["python"] = shutil.which(arguments.python) or arguments.python
    try:
        config = config_from_data(
            {"runs": [{key: one for key, one in entry.items() if one is not None}]}, Path("audit")
        )
        plan = Plan(config, "run", arguments.output, keep_trace=arguments.keep_trace)
        plan.check_runnable()
    except ConfigError as error:
        lines = (line.removeprefix("runs: ").removeprefix("runs[0].").removeprefix("app: ") for line in error.problems)
        raise FLTestError("\n".join(lines).replace(", and its path is relative to the config", "")) from None
    return plan


def _audit_app(plan: Plan, folder: Path) -> tuple[RunResult, list[Outcome]]:
    """One cell, which is never cached. The last audit's files stay until this one has a verdict."""
    attempt = folder / ATTEMPT_FOLDER
    shutil.rmtree(attempt, ignore_errors=True)
    cell, launcher = replace(plan.grid[0], place=str(attempt)), Launcher()
    print(f"running {cell.spec.app}; meanwhile, its own output is in {attempt / LOG_FILE}", file=sys.stderr)
    # In a thread, so that Ctrl-C lets the cell end its processes, and does not kill it.
    with tempfile.TemporaryDirectory() as private, ThreadPoolExecutor(1) as pool:
        cell.lay_out(secrets_folder=private)
        try:
            status = pool.submit(launcher.run, attempt).result()
        finally:
            launcher.stop_all()
    run = Judge(plan, {cell.folder: describe_status(status, attempt)}).result(cell)
    if run.cannot_run:
        raise CannotRunError(f"{cell.spec.app} could not run: {run.error}\nits own output is in {attempt / LOG_FILE}")
    move_results(attempt, folder)
    attempt.rmdir()
    run.folder = str(folder)
    label = Labeller([run.params])
    (outcome,) = audit_outcomes([run], label)
    label_known(outcome, run)
    return run, [outcome, *check_outcomes([run], label)]


def _run_config(texts: list[str]) -> dict[str, str]:
    """As `flwr run` takes it: key=value, parted by spaces, with quotes around a text that has some."""
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise FLTestError(f"--run-config: {error}") from None
    if wrong := [word for word in words if "=" not in word.lstrip("=")]:
        raise FLTestError(f"--run-config: write key=value with no space around the =, not '{wrong[0]}'")
    return {key: value for key, _, value in (word.partition("=") for word in words)}
