"""`audit`: judge a user's own app, or a trace that a Recorder or `--keep-trace` wrote."""

import shlex
import shutil
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from fltest._base.errors import CANNOT_RUN, ConfigError, FLTestError
from fltest._base.files import check_writable, write_atomically
from fltest.apps.errors import MISSING_PACKAGE
from fltest.audit.outcomes import audit_outcomes, check_outcomes
from fltest.audit.recorded import audit_trace
from fltest.commands.flags import strategy_flag
from fltest.config.apps import app_name
from fltest.config.labels import Labeller, show
from fltest.config.loading import config_from_data
from fltest.pipeline.judge import Judge
from fltest.pipeline.launcher import Launcher, describe_status
from fltest.pipeline.plan import Plan
from fltest.records.cells import LOG_FILE
from fltest.records.reports import PAGES, Outcome, Report, RunResult, now, summarise
from fltest.records.stored import with_checksum
from fltest.reporting.overview import Overview
from fltest.reporting.terminal import make_console, print_overview, say
from fltest.testing.causes import group_causes
from fltest.testing.known import label_known
from fltest.testing.verdict import passes
from fltest.trace.format import HEADER_FILE, INITIAL_FILE, ROUND_PREFIX
from fltest.trace.reader import Trace

# The flags that only an app takes, and their keys in a config.
_APP_FLAGS = {"nodes": "num_clients", "rounds": "num_rounds", "python": "python", "timeout": "timeout", "seed": "seed"}


def audit(arguments: Namespace) -> int:
    """Write the report and the pages, and print the verdict."""
    folder = Path(arguments.folder)
    name = app_name(arguments.folder, "")
    stem = str(Path(arguments.output, name))
    report_file = Path(f"{stem}_audit.json")
    if report_file.exists():  # no old PASS outlives a folder that cannot be read
        for file in (report_file, *(Path(stem + suffix) for suffix in PAGES)):
            file.unlink(missing_ok=True)
    is_trace = any(any(folder.glob(pattern)) for pattern in (HEADER_FILE, INITIAL_FILE, f"{ROUND_PREFIX}*/client_*"))
    run, outcomes = _audit_trace(arguments, name) if is_trace else _audit_app(arguments, Path(f"{stem}_audit"))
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
    write_atomically(report_file, with_checksum(report))
    overview, console = Overview([report]), make_console()
    from fltest.reporting.files import write_pages  # here, so that a refusal does not pay for it

    write_pages(name, overview, stem)
    print_overview(console, overview)
    say(console, f"report: {stem}.html")
    if MISSING_PACKAGE in (run.error or ""):
        return CANNOT_RUN
    return 0 if passes(outcomes, strict=arguments.strict) else 1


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


def _audit_app(arguments: Namespace, place: Path) -> tuple[RunResult, list[Outcome]]:
    """One cell, never cached: an app may read data that FLTest cannot see."""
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
    cell = replace(plan.grid[0], place=str(place))
    cell.lay_out()
    print(f"running {arguments.folder}; its own output goes to {place / LOG_FILE}", file=sys.stderr)
    launcher = Launcher()
    with ThreadPoolExecutor(1) as pool:  # so that Ctrl-C lets the cell end its processes, and does not kill it
        try:
            status = pool.submit(launcher.run, place).result()
        finally:
            launcher.stop_all()
    run = Judge(plan, {cell.folder: describe_status(status, place)}).result(cell)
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
