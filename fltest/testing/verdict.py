"""From all outcomes to one verdict, and to the exit status."""

from collections.abc import Sequence

from fltest.records.reports import Outcome


def check_name(outcome: Outcome) -> str:
    """The check as users know it: determinism is stored as a differential test."""
    return "determinism" if outcome.evidence.get("mode") == "determinism" else outcome.test_type


def idle_checks(outcomes: Sequence[Outcome]) -> list[str]:
    """The checks that were asked for, and judged nothing at all."""
    judged = {
        check_name(outcome)
        for outcome in outcomes
        if outcome.status not in ("SKIP", "INCONCLUSIVE") or outcome.evidence.get("rounds_judged")
    }
    return [name for name in dict.fromkeys(map(check_name, outcomes)) if name not in judged]


def verdict(outcomes: Sequence[Outcome]) -> str:
    """PASS only if something was checked, nothing failed, and nothing is left open."""
    statuses = {outcome.status for outcome in outcomes}
    if "FAIL" in statuses:
        return "FAIL"
    if "INCONCLUSIVE" in statuses or idle_checks(outcomes):
        return "INCONCLUSIVE"
    return "PASS" if outcomes else "SKIP"


def passes(outcomes: Sequence[Outcome], *, strict: bool) -> bool:
    """Whether the exit status is 0."""
    refused = ("FAIL", "INCONCLUSIVE") if strict else ("FAIL",)
    return not idle_checks(outcomes) and not any(outcome.status in refused for outcome in outcomes)
