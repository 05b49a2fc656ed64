"""Turning what the judge found in each run into the outcomes of a report.

A run's rounds give one outcome, and each check of its clients gives another.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fltest._base.arrays import tensor_name
from fltest._base.causes import Cause
from fltest._base.usercode import is_reference
from fltest.records.cells import Metrics
from fltest.records.findings import Audit, Finding, Verdict
from fltest.records.reports import Outcome, RunResult, Status

MAX_WEIGHTS_SHOWN = 12
DIVERGED_LOSS = 1e3  # of a classifier

CRASH = Cause(
    "crash",
    "The run stopped with an error, which follows the name.",
    "It has no result.",
    "Read the error, and the cell's log for its traceback.",
)
HANG = Cause(
    "hang",
    "A round used many times its usual processor time, and was ended.",
    "A real federation would never finish.",
    "Look at the loop that the message names.",
)


def audit_outcomes(runs: Sequence[RunResult], label: Callable[[dict[str, Any]], str]) -> list[Outcome]:
    """Return an outcome for each run's rounds. A failed cell gets a FAIL even with the audit off."""
    return [_outcome(run, label(run.params)) for run in runs if run.audit or run.status != "success"]


def check_outcomes(run: RunResult, checks: Sequence[Verdict], label: str) -> list[Outcome]:
    """Return an outcome for each of these checks of an app."""
    return [
        Outcome(
            test_type="app",
            name=f"{run.run_name}, {label} :: {check.name}",
            status=check.status,
            detail=detail_of(check),
            evidence={"run_ids": [run.run_id], "check": check.name, **_evidence_of(check)},
            warnings=[check.warning] if check.warning else [],
        )
        for check in checks
    ]


def detail_of(check: Verdict) -> str:
    """Return a check's message. A PASS names the clients that it speaks of, unless that is all."""
    probed = check.clients if check.status == "PASS" else None
    return check.message + (f" (probed: client {_first(list(map(str, probed)))})" if probed else "")


def _evidence_of(check: Verdict) -> dict[str, Any]:
    found = check.finding.model_dump(include={"round", "client", "place"}) if check.finding else {}
    found |= {"cause": check.cause, "how": check.how, "probed": check.clients}
    return {name: value for name, value in found.items() if value is not None}


def _outcome(run: RunResult, label: str) -> Outcome:
    if run.cannot_run:
        detail, ids = f"it could not run: {run.error}", {"run_ids": [run.run_id]}
        return Outcome(
            test_type="audit", name=f"{run.run_name}, {label}", status="INCONCLUSIVE", detail=detail, evidence=ids
        )
    audit = run.audit or Audit()
    evidence: dict[str, Any] = {
        "run_ids": [run.run_id],
        "rounds": len(run.history),
        "rounds_judged": len(run.history.keys() - audit.inconclusive.keys() if audit.laws else audit.error_over_bound)
        or int(bool(run.stopped)),
    }
    evidence |= {"rounds_replayed": audit.rounds_replayed} if audit.rounds_replayed else {}
    evidence |= {"has_no_formula": True} if audit.has_no_formula else {}
    lines = []
    if audit.finding:
        evidence |= audit.finding.model_dump(exclude_none=True)
        evidence["findings"] = [one.model_dump(include={"round", "stage", "cause"}) for one in audit.findings]
        lines += [*describe(audit.finding), *_later(audit.findings)]
        is_of_server = any(one.stage in ("aggregation", "health") for one in audit.findings)
        if (code := users_code(run)) and (is_of_server or not run.implementation):
            evidence["code"] = code
            whose = f"and not {run.framework}'s own class" if run.implementation else "which is your own backend"
            lines.append(f"this comes from {code}, {whose}")
    if run.status != "success" and not any(finding.message in (run.error or "") for finding in audit.findings):
        evidence.setdefault("cause", _crash_cause(run))
        lines.append(f"the cell failed: {run.error}")
    status: Status = "FAIL" if lines else "PASS"
    doubts = _inconclusive_rounds(run, audit)
    if not lines and audit.understood and not run.history:
        lines, status = [audit.understood], "INCONCLUSIVE"
    elif not lines:
        ratios = [ratio for round, ratio in audit.error_over_bound.items() if round not in doubts and ratio is not None]
        worst = f"; the largest error is {max(ratios):.2f} of its bound" if ratios else ""
        lines.append(audit.laws or f"{len(ratios)} of {len(run.history)} aggregates checked{worst}")
        status = "INCONCLUSIVE" if doubts or audit.laws else "PASS"
    if doubts and run.status == "success":
        evidence["inconclusive_rounds"] = list(doubts)
        for reason in dict.fromkeys(doubts.values()):
            lines.append(f"{_rounds([round for round in doubts if doubts[round] == reason])} not judged: {reason}")
    stop = [
        f"round {len(run.history) + 1} and all after it did not run: "
        f"at a client's failure, the framework stopped with {run.stopped}"
    ]
    if audit.understood and run.history:
        evidence["understood"] = audit.understood
    if audit.notes:
        evidence["notes"] = audit.notes
        lines += [f"note: {note}" for note in audit.notes]
    supplied = " (supplied)" if run.aggregation == "supplied" else ""
    return Outcome(
        test_type="audit",
        name=f"{run.run_name}{supplied}, {label}".removesuffix(", "),
        status=status,
        detail="\n".join(lines),
        evidence=evidence,
        warnings=[*(stop if run.stopped else []), *filter(None, [divergence(run)]), *audit.warnings],
    )


def users_code(run: RunResult) -> str | None:
    """Return the user's class or backend that aggregates, if one does."""
    is_own_backend = is_reference(run.framework) and not run.framework.startswith("fltest.")
    return run.implementation or (run.framework if is_own_backend else None)


def divergence(run: RunResult) -> str | None:
    """Return a warning if training has ended in numbers that mean nothing, however rightly they were aggregated."""

    def has_diverged(metrics: Metrics) -> bool:
        loss = metrics.get("loss", 0.0)
        limit = DIVERGED_LOSS if "accuracy" in metrics else math.inf
        return loss is None or (isinstance(loss, float) and not abs(loss) < limit)

    is_servers_doing = run.audit and any(finding.stage == "health" for finding in run.audit.findings)
    if is_servers_doing or not has_diverged(run.final):
        return None
    first = next((round for round, metrics in run.history.items() if has_diverged(metrics)), len(run.history))
    loss = run.history.get(first, run.final)["loss"]
    return f"training diverged: the loss is {math.nan if loss is None else loss:.3g} in round {first}"


def _inconclusive_rounds(run: RunResult, audit: Audit) -> dict[int, str]:
    """A round is judged only if the record shows it, whoever wrote the record."""
    judged = {round for round, ratio in audit.error_over_bound.items() if ratio is not None}
    judged |= {finding.round for finding in audit.findings}
    silent = {
        round: "the record holds no verdict on it" for round in run.history if round not in judged and not audit.laws
    }
    return dict(sorted((silent | audit.inconclusive).items()))


def _later(findings: list[Finding]) -> Iterator[str]:
    """A line for each way of failing, without the first finding itself."""
    by_cause: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        by_cause[finding.stage, finding.cause].append(finding)
    for first, *others in by_cause.values():
        again = [finding.round for finding in others if finding.round != first.round]
        repeated = f"the same in {_rounds(again)}" if again else ""
        if first is not findings[0]:
            yield describe(first)[0] + (f" ({repeated})" if again else "")
        elif again:
            yield repeated


def _rounds(numbers: list[int]) -> str:
    numbers = sorted(set(numbers))
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"rounds {numbers[0]} to {numbers[-1]}"
    return ("round " if len(numbers) == 1 else "rounds ") + ", ".join(map(str, numbers))


def _crash_cause(run: RunResult) -> str:
    """The error without its numbers, so that one fault in several cells is one cause."""
    return f"{CRASH}: " + re.sub(r"\d+(\.\d+)?", "N", (run.error or "").partition("\n")[0])[:200]


def crash_kind(error: str) -> str:
    """Return the type of the innermost exception that the error names, as a coarse cause of the crash."""
    return f"{CRASH}: " + ["error", *re.findall(r"\b[A-Z]\w+(?:Error|Exception|Exit|Iteration)\b", error)][-1]


def describe(finding: Finding) -> list[str]:
    """Return a finding as lines for the user."""
    lines = [f"round {finding.round}, {finding.stage}: {finding.message}"]
    if finding.expected_weights and finding.found_weights:
        expected, found = finding.expected_weights, finding.found_weights
        gap = max(abs(first - second) for first, second in zip(expected, found, strict=True))
        digits = 2 if gap >= 0.01 else 4
        clients = finding.clients or []
        named = "" if clients == list(range(len(clients))) else f"for clients {_first(list(map(str, clients)))}: "
        lines.append(f"{named}expected {_weights(expected, digits)}, found {_weights(found, digits)}")
    if finding.error is not None:
        lines.append(f"{tensor_name(str(finding.tensor))} is off by {finding.error:.2g} (bound {finding.bound:.2g})")
    return lines


def _weights(weights: list[float], digits: int) -> str:
    return _first([f"{weight:z.{digits}f}" for weight in weights])


def _first(words: list[str]) -> str:
    return " ".join(words[:MAX_WEIGHTS_SHOWN]) + (" …" if len(words) > MAX_WEIGHTS_SHOWN else "")
