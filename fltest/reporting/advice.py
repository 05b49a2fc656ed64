"""What to do about a failure, and the command that shows it again."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from fltest.config.labels import show
from fltest.judging.outcomes import divergence
from fltest.records.cells import ARRAYS_FOLDER, LOG_FILE
from fltest.records.reports import TRACE_ENGINE, Outcome, Report, RunResult
from fltest.reporting.catalogue import catalogue
from fltest.strategies import STRATEGIES
from fltest.strategies._causes import NON_FINITE
from fltest.strategies._optimizer import ServerOptimizer
from fltest.testing.differential import DISAGREEMENT, WEIGHTS_DIFFER
from fltest.testing.known import strategy_name
from fltest.testing.verdict import check_name
from fltest.trace.folder import round_folder

_ONLY_WATCH = ("dlg", "membership_inference")  # attacks that change nothing


def _on_config(report: Report, command: str, *flags: str) -> str:
    assert report.config is not None
    return shlex.join(["fltest", command, f"./{report.config}" if report.config[0] == "-" else report.config, *flags])


def rerun_command(outcome: Outcome, report: Report) -> str | None:
    """One that trains and checks these runs alone, if a config's file made them."""
    if report.command or not report.config:
        return report.command
    is_diff = outcome.test_type == "differential"
    command = "metamorphic" if report.kind == "metamorphic" else "diff" if is_diff else "run"
    needs_all = (report.kind == "metamorphic" and outcome.test_type != "metamorphic") or (
        is_diff and report.tolerance is None  # which then comes from the other seeds
    )
    return _on_config(report, command, *([] if needs_all else ["--fresh", "--only", *outcome.evidence["run_ids"]]))


def reproducer_command(outcome: Outcome, report: Report, runs: Sequence[RunResult]) -> str | None:
    """One that runs the script for the framework alone, or writes it with a minimal config."""
    if "reproducer" in outcome.evidence:
        return shlex.join(["python", outcome.evidence["reproducer"]])
    if not report.config or report.kind == "metamorphic" or outcome.test_type != "audit":
        return None
    if "app" in runs[0].params or runs[0].mishap:
        return None
    return _on_config(report, "shrink", "--only", runs[0].run_id)


def replay_command(outcome: Outcome, runs: Sequence[RunResult]) -> str | None:
    """One that runs an app's failing call or aggregation again."""
    run, cause = runs[0], outcome.evidence["cause"].partition(":")[0]
    if outcome.test_type not in ("audit", "app") or "app" not in run.params or run.engine == TRACE_ENGINE:
        return None
    return shlex.join(["fltest", "replay", f"./{run.folder}" if run.folder[0] == "-" else run.folder, cause])


def advice_on(outcome: Outcome, runs: Sequence[RunResult]) -> str:
    """Return the next step, where it is not to run the reproducer: the catalogue's fix, and where the evidence lies."""
    if mishap := next((catalogue().get(run.mishap) for run in runs if run.mishap), None):
        return f"{_as_clause(mishap.fix)}; the cell is tried again on the next run"
    cause, where = catalogue().get(outcome.evidence["cause"]), _where_to_look(outcome, runs)
    is_comparison = outcome.test_type in ("differential", "metamorphic")
    if cause is None or "known" in outcome.evidence or (is_comparison and where):
        return where or "compare the runs' logs"
    return "; ".join(filter(None, [f"{_as_clause(cause.fix)} (`fltest explain {cause}`)", where]))


def advice_on_divergence(run: RunResult) -> str:
    """Return what to change in a run whose training diverged: the likeliest of the settings that it has."""
    params = run.params
    if "client_lr" not in params:
        return "lower the learning rate in your own code"
    attacks = [one for one in params.get("attacks", []) if show(one).partition("(")[0] not in _ONLY_WATCH]
    if attacks:
        return f"that may be the work of {show(attacks)}: weaken it, or add a defense"
    protections, strategy = show([*params.get("defenses", []), params["strategy"]]), STRATEGIES.get(strategy_name(run))
    if re.search("noise|local_dp|svt_privacy", protections):
        return f"lower the noise of {protections}, or client_lr"
    if strategy and issubclass(strategy, ServerOptimizer):
        return f"lower client_lr, or the server's rate in {show(params['strategy'])}"
    return f"lower client_lr, which is {params['client_lr']:g}"


def _as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:].removesuffix(".")


def _where_to_look(outcome: Outcome, runs: Sequence[RunResult]) -> str:
    evidence, first = outcome.evidence, runs[0]
    if "reproducer" in evidence:
        return f"{evidence['bug_report']} is the text of a bug report"
    if "arrays" in evidence:
        return f"the failing round's arrays are in {evidence['arrays']}"
    if outcome.test_type == "app":
        return "" if first.engine == TRACE_ENGINE else f"the app's own output is in {first.folder}/{LOG_FILE}"
    if outcome.test_type == "audit" and "app" in first.params:
        if first.status != "success":
            return f"the app's own output is in {first.folder}/{LOG_FILE}"
        is_known = "known" in evidence
        way = (
            "your code is not at fault; take its way out, or another strategy"
            if is_known
            else "--strategy names another definition"
        )
        return f"the round's arrays are in {first.folder}/{ARRAYS_FOLDER}; {way}"
    if first.engine == TRACE_ENGINE and "round" not in evidence:
        return "the recorded run ended with this error"
    if first.engine != TRACE_ENGINE and (crashed := [run for run in runs if run.status != "success"]):
        return f"read {crashed[0].folder}/{LOG_FILE}; the cell is tried again on the next run"
    if first.engine == TRACE_ENGINE:
        calls = round_folder(Path(first.folder), evidence["round"])
        return f"the round is in {calls}; --strategy names another definition"
    if outcome.test_type == "audit":
        accept = "accept it with testing.expected, or use another strategy; " if "known" in evidence else ""
        return f"{accept}the round's arrays are in {first.folder}/{ARRAYS_FOLDER}"
    return _advice_on_comparison(outcome, runs)


def _advice_on_comparison(outcome: Outcome, runs: Sequence[RunResult]) -> str:
    cause = outcome.evidence["cause"]
    if cause == "cell_failed":
        return f"read {outcome.evidence['repeat_folder']}/{LOG_FILE}"
    if check_name(outcome) == "determinism" and cause == DISAGREEMENT:
        return _as_clause(WEIGHTS_DIFFER.fix)
    if cause != WEIGHTS_DIFFER and any(run.audit and run.audit.finding for run in runs):
        return "see the audit's diagnosis of these cells"
    if cause == NON_FINITE:
        return f"training diverged; {advice_on_divergence(next(filter(divergence, runs), runs[0]))}"
    if cause != DISAGREEMENT:
        return ""
    if not all(run.audit for run in runs):
        return "turn testing.audit on to find the round and the cause"
    if any(run.audit and run.audit.inconclusive for run in runs):
        return "no audit failed, but some rounds could not be judged; start with those"
    return "every audit passed, so this is rounding or noise that training amplified; compare the curves"
