"""Known divergences: a failure that the user has accepted is XFAIL, and one that has stopped is XPASS."""

from collections.abc import Sequence

from fltest.config.checks import Expected
from fltest.records.findings import Finding
from fltest.records.reports import Outcome, RunResult
from fltest.testing.differential import cross_framework
from fltest.testing.known import strategy_name


def _applies(entry: Expected, run: RunResult) -> bool:
    """An entry speaks of a framework's own class, and never of a user's code or of our formula."""
    return (entry.framework, entry.strategy, "built-in") == (run.framework, strategy_name(run), run.aggregation)


def _covers(entry: Expected, finding: Finding) -> bool:
    """Only a cause that gives the very arrays, so never an absent client, a wrong delivery or an unexplained result."""
    return finding.reproduced and entry.cause == finding.cause


def _findings(run: RunResult) -> list[Finding]:
    return run.audit.findings if run.audit and run.status == "success" else []


def _excuse(outcome: Outcome, run: RunResult, entries: Sequence[Expected]) -> list[str]:
    """The reasons, if they cover all of the run's findings. Otherwise its audit's outcome says what is left."""
    entries = [entry for entry in entries if _applies(entry, run)]
    used = [entry for entry in entries if any(_covers(entry, finding) for finding in _findings(run))]
    left = [finding for finding in _findings(run) if not any(_covers(entry, finding) for entry in used)]
    if left and entries:
        outcome.detail += f"\ntesting.expected does not cover round {left[0].round}'s {left[0].cause}"
        outcome.detail += "" if left[0].reproduced else ", which no known explanation reproduces"
    return [] if left else list(dict.fromkeys(entry.reason for entry in used))


def accept_known(outcomes: list[Outcome], runs: Sequence[RunResult], entries: Sequence[Expected]) -> list[Outcome]:
    """Turn accepted failures into XFAIL, and add an XPASS for each entry that has stopped."""
    by_id = {run.run_id: run for run in runs}
    audits = {outcome.evidence["run_ids"][0]: outcome for outcome in outcomes if outcome.test_type == "audit"}
    excuses = {run_id: _excuse(outcome, by_id[run_id], entries) for run_id, outcome in audits.items()}
    reasons = {run_id: "; ".join(excuse) for run_id, excuse in excuses.items() if excuse}
    for outcome in outcomes:
        involved = outcome.evidence["run_ids"]
        accepted = [run_id for run_id in involved if run_id in reasons]
        if outcome.status != "FAIL" or not accepted:
            continue
        if outcome.test_type != "audit":
            # Parity is excused only if the other runs agree among themselves.
            if outcome.evidence.get("mode") != "cross_framework" or outcome.evidence["cause"] == "metric_missing":
                continue
            others = [by_id[run_id] for run_id in involved if run_id not in reasons]
            rest = cross_framework(others, outcome.evidence["metric"], outcome.evidence["tolerance"])
            if any(other.status == "FAIL" for other in rest):
                continue
        outcome.status = "XFAIL"
        outcome.detail += f"\nexpected: {reasons[accepted[0]]}"
    return outcomes + [stopped for entry in entries if (stopped := _stopped(entry, runs))]


def _stopped(entry: Expected, runs: Sequence[RunResult]) -> Outcome | None:
    audited = [run for run in runs if _applies(entry, run) and run.audit and run.status == "success"]
    if not audited or any(_covers(entry, finding) for run in audited for finding in _findings(run)):
        return None
    if any(
        run.audit and (run.audit.inconclusive or not all(one.reproduced for one in _findings(run))) for run in audited
    ):
        return None  # it may lie in what was not judged or not explained
    return Outcome(
        test_type="audit",
        name=f"{entry.framework} {entry.strategy}",
        status="XPASS",
        detail=f"no longer happens in any of {len(audited)} cell(s): {entry.reason}\nremove it from testing.expected",
        evidence={"run_ids": [run.run_id for run in audited]},
    )
