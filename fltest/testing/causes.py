"""Failures grouped by what they share."""

from collections import defaultdict
from collections.abc import Sequence

from fltest.config.labels import varying_knobs
from fltest.records.reports import Cause, Outcome, RunResult


def signature(outcome: Outcome) -> str:
    """Two failures with one signature fail in the same way."""
    evidence = outcome.evidence
    needs = f" with {'+'.join(evidence['needs'])}" if evidence.get("needs") else ""
    return f"{evidence.get('stage') or evidence.get('mode') or outcome.test_type}/{evidence['cause']}{needs}"


def group_causes(outcomes: Sequence[Outcome], runs: Sequence[RunResult]) -> list[Cause]:
    """One cause for each way of failing, on each set of runs."""
    by_id = {run.run_id: run for run in runs}
    groups: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for place, outcome in enumerate(outcomes):
        if outcome.status == "FAIL":
            names = dict.fromkeys(by_id[run_id].run_name for run_id in outcome.evidence["run_ids"])
            groups[signature(outcome), tuple(names)].append(place)
    causes = []
    for (cause, run_names), places in groups.items():
        failing = [by_id[run_id].params for place in places for run_id in outcomes[place].evidence["run_ids"]]
        varied = varying_knobs([run.params for run in runs if run.run_name in run_names])
        common = {
            name: failing[0][name]
            for name in varied
            if name in failing[0] and all(params.get(name) == failing[0][name] for params in failing)
        }
        causes.append(Cause(cause=cause, run_name=", ".join(run_names), outcomes=places, common=common))
    return causes
