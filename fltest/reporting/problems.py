"""The different things that are wrong: failures by cause across backends, each with the comparisons that it spoils."""

from collections import defaultdict
from dataclasses import dataclass

from fltest._base.seeds import stable_hash
from fltest.records.reports import Outcome
from fltest.reporting.overview import Failure, Overview
from fltest.testing.causes import Leads, signature
from fltest.testing.known import known_findings


@dataclass(frozen=True)
class Problem:
    """`consequences` are failed comparisons, each with those of its runs that failed their audit in this way."""

    key: str
    title: str
    failure: Failure
    consequences: list[tuple[Outcome, list[str]]]


def _key(outcome: Outcome) -> str:
    evidence = outcome.evidence
    return stable_hash([evidence.get("known", [])[:1] or signature(outcome), evidence.get("code")])[:8]


def _title(outcome: Outcome) -> str:
    evidence = outcome.evidence
    if known := [name for name in evidence.get("known", []) if name in known_findings()]:
        return known[0].replace("_", " ")
    cause = "crash" if evidence["cause"].startswith("crash") else evidence["cause"].replace("_", " ")
    cause = {"has effect": "a setting has no effect", "disagreement": "the runs disagree"}.get(cause, cause)
    needs = f" with {', '.join(evidence['needs'])}" if evidence.get("needs") else ""
    return cause + needs + (f" in {evidence['code']}" if "code" in evidence else "")


def problems_of(overview: Overview) -> list[Problem]:
    """New ones before those that FLTest knows, and then the most frequent first."""
    failed = [outcome for outcome in overview.outcomes if outcome.status == "FAIL"]
    audits = {outcome.evidence["run_ids"][0]: _key(outcome) for outcome in failed if outcome.test_type == "audit"}
    own: dict[str, list[Outcome]] = defaultdict(list)
    following: dict[str, list[tuple[Outcome, list[str]]]] = defaultdict(list)
    for outcome in failed:
        evidence = outcome.evidence
        may_follow = evidence.get("mode") == "cross_framework" or evidence["cause"] == "cell_failed"
        blamed = [run_id for run_id in evidence["run_ids"] if run_id in audits] if may_follow else []
        if evidence["cause"] == "cell_failed":
            blamed = [run_id for run_id in blamed if overview.runs[run_id].status != "success"]
        if blamed:
            key = audits[blamed[0]]
            following[key].append((outcome, [run_id for run_id in blamed if audits[run_id] == key]))
        else:
            own[_key(outcome)].append(outcome)
    leads = Leads(overview.outcomes, overview.runs)
    problems = [
        Problem(key, _title(outcomes[0]), overview.failure_of(outcomes, leads.of(outcomes)), following[key])
        for key, outcomes in own.items()
    ]
    return sorted(problems, key=lambda problem: (problem.failure.is_known, -len(problem.failure.outcomes)))
