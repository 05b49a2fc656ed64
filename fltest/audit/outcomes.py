"""Each cell's audit as an outcome."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from fltest.records.findings import Finding
from fltest.records.reports import Outcome, RunResult

MAX_WEIGHTS_SHOWN = 12


def audit_outcomes(runs: Sequence[RunResult], label: Callable[[dict[str, Any]], str]) -> list[Outcome]:
    """A failed cell gets a FAIL even with the audit off, so that no summary hides it."""
    return [_outcome(run, label(run.params)) for run in runs if run.audit or run.status != "success"]


def _outcome(run: RunResult, label: str) -> Outcome:
    evidence: dict[str, Any] = {"run_ids": [run.run_id]}
    finding = run.audit.finding if run.audit else None
    lines = []
    if finding:
        evidence |= finding.model_dump(exclude_none=True)
        lines += describe(finding)
    if run.status != "success" and not (finding and finding.message in (run.error or "")):
        evidence.setdefault("cause", _crash_cause(run))
        lines.append(f"the cell failed: {run.error}")
    if not lines:
        assert run.audit is not None
        ratios = [ratio for ratio in run.audit.error_over_bound.values() if ratio is not None]
        worst = f"; the largest error is {max(ratios):.2f} of its bound" if ratios else ""
        lines.append(f"{len(ratios)} of {len(run.history)} aggregates checked{worst}")
    supplied = " (supplied)" if run.aggregation == "supplied" else ""
    return Outcome(
        test_type="audit",
        name=f"{run.run_name}{supplied} {label}",
        status="FAIL" if "cause" in evidence else "PASS",
        detail="\n".join(lines),
        evidence=evidence,
        warnings=run.audit.warnings if run.audit else [],
    )


def _crash_cause(run: RunResult) -> str:
    """The error without its numbers, so that one fault in several cells is one cause."""
    return "crash: " + re.sub(r"\d+(\.\d+)?", "N", (run.error or "").partition("\n")[0])[:200]


def describe(finding: Finding) -> list[str]:
    """A finding as lines for the user."""
    lines = [f"round {finding.round}, {finding.stage}: {finding.message}"]
    if finding.expected_weights and finding.found_weights:
        expected, found = finding.expected_weights, finding.found_weights
        gap = max(abs(first - second) for first, second in zip(expected, found, strict=True))
        digits = 2 if gap >= 0.01 else 4
        clients = finding.clients or []
        named = "" if clients == list(range(len(clients))) else f"for clients {_first(list(map(str, clients)))}: "
        lines.append(f"{named}expected {_weights(expected, digits)}, found {_weights(found, digits)}")
    if finding.error is not None:
        lines.append(f"{finding.tensor} is off by {finding.error:.2g} (bound {finding.bound:.2g})")
    return lines


def _weights(weights: list[float], digits: int) -> str:
    return _first([f"{weight:z.{digits}f}" for weight in weights])


def _first(words: list[str]) -> str:
    return " ".join(words[:MAX_WEIGHTS_SHOWN]) + (" …" if len(words) > MAX_WEIGHTS_SHOWN else "")
