"""Known divergences: a failure that the user has accepted is XFAIL, and one that has stopped is XPASS."""

from collections.abc import Sequence

from fltest.config.checks import Expected
from fltest.records.reports import Outcome, RunResult
from fltest.testing.differential import cross_framework


def _applies(entry: Expected, run: RunResult) -> bool:
    strategy = run.params["strategy"]
    name = strategy if isinstance(strategy, str) else strategy["name"]
    return (entry.framework, entry.strategy) == (run.framework, name)


def _accepts(entry: Expected, run: RunResult) -> bool:
    """An entry speaks of an algorithm, so it never covers a crash, an absent client or a wrong delivery."""
    finding = run.audit.finding if run.audit and run.status == "success" else None
    return (
        finding is not None
        and _applies(entry, run)
        and finding.stage in ("aggregation", "health")
        and entry.cause in (None, finding.cause)
    )


def accept_known(
    outcomes: list[Outcome], runs: Sequence[RunResult], entries: Sequence[Expected], metric: str, tolerance: float
) -> list[Outcome]:
    """Turn accepted failures into XFAIL, and add an XPASS for each entry that has stopped."""
    by_id = {run.run_id: run for run in runs}
    reasons = {run.run_id: entry.reason for entry in entries for run in runs if _accepts(entry, run)}
    for outcome in outcomes:
        involved = outcome.evidence["run_ids"]
        accepted = [run_id for run_id in involved if run_id in reasons]
        if outcome.status != "FAIL" or not accepted:
            continue
        if outcome.test_type != "audit":
            # Parity is excused only if the other runs agree among themselves.
            if outcome.evidence.get("mode") != "cross_framework" or outcome.evidence["cause"] == "metric_missing":
                continue
            rest = cross_framework([by_id[run_id] for run_id in involved if run_id not in reasons], metric, tolerance)
            if any(other.status == "FAIL" for other in rest):
                continue
        outcome.status = "XFAIL"
        outcome.detail += f"\nexpected: {reasons[accepted[0]]}"
    return outcomes + [stopped for entry in entries if (stopped := _stopped(entry, runs))]


def _stopped(entry: Expected, runs: Sequence[RunResult]) -> Outcome | None:
    audited = [run for run in runs if _applies(entry, run) and run.audit and run.status == "success"]
    if not audited or any(_accepts(entry, run) for run in audited):
        return None
    return Outcome(
        test_type="audit",
        name=f"{entry.framework} {entry.strategy}",
        status="XPASS",
        detail=f"no longer happens in any of {len(audited)} cell(s): {entry.reason}\nremove it from testing.expected",
        evidence={"run_ids": [run.run_id for run in audited]},
    )
