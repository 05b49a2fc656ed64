"""Failures grouped by how they fail, and the settings that set them apart from what passes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fltest.config.labels import Params, show, varying_knobs
from fltest.records.reports import Cause, Outcome, RunResult
from fltest.testing.verdict import check_name

LEAST_IN_SAMPLE = 3  # failing experiments, and passing ones


def signature(outcome: Outcome) -> str:
    """Two failures with one signature fail in the same way."""
    evidence = outcome.evidence
    needs = f" with {'+'.join(evidence['needs'])}" if evidence.get("needs") else ""
    return f"{evidence.get('stage') or evidence.get('mode') or outcome.test_type}/{evidence['cause']}{needs}"


def _test_of(outcome: Outcome, runs: Mapping[str, RunResult]) -> tuple[object, ...]:
    """Shared by the outcomes of one check on the same entries of `runs`."""
    names = tuple(dict.fromkeys(runs[run_id].run_name for run_id in outcome.evidence["run_ids"]))
    return check_name(outcome), names, *map(outcome.evidence.get, ("check", "relation", "parameter"))


class Leads:
    """A setting is one if all that fail in some way have it, and one of them passes when that alone is changed.

    A sample of a grid has no such pairs. There it is the one setting that parts several failures from several passes.
    """

    def __init__(self, outcomes: Sequence[Outcome], runs: Mapping[str, RunResult]) -> None:
        self._runs, self._passing = runs, defaultdict[tuple[object, ...], list[Params]](list)
        self._showing = defaultdict[tuple[object, ...], list[Params]](list)  # by the test and a cause, first or not
        for outcome in outcomes:
            if outcome.status == "PASS":
                self._passing[_test_of(outcome, runs)] += self._settings(outcome)
            for cause in {finding["cause"] for finding in outcome.evidence.get("findings", [])}:
                self._showing[_test_of(outcome, runs), cause] += self._settings(outcome)

    def _settings(self, outcome: Outcome) -> list[Params]:
        return [self._runs[run_id].params for run_id in outcome.evidence["run_ids"]]

    def of(self, failures: Sequence[Outcome]) -> Params:
        """Those of failures that share a cause."""
        if any(self._runs[run_id].mishap for failure in failures for run_id in failure.evidence["run_ids"]):
            return {}
        failing = [params for failure in failures for params in self._settings(failure)]
        tests = dict.fromkeys(_test_of(failure, self._runs) for failure in failures)
        failing += [params for test in tests for params in self._showing[test, failures[0].evidence["cause"]]]
        first, passing = failing[0], [params for test in tests for params in self._passing[test]]
        varying = varying_knobs([*failing, *passing])
        # A knob that only some runs have, such as a distribution's parameter, follows from another.
        shared = [name for name in varying if all(name in params for params in (*failing, *passing))]

        def decides(name: str) -> bool:
            def rest(params: Params) -> tuple[str, ...]:
                return tuple(show(params[other]) for other in shared if other != name)

            others = (params for params in passing if params.get(name) != first[name])
            return not set(map(rest, failing)).isdisjoint(map(rest, others))

        common = [name for name in varying if name in first and all(one.get(name) == first[name] for one in failing)]
        parting = [name for name in common if all(params.get(name) != first[name] for params in passing)]
        are_several = min(len({show(params) for params in some}) for some in (failing, passing)) >= LEAST_IN_SAMPLE
        return {name: first[name] for name in common if decides(name) or (are_several and parting == [name])}


def group_causes(outcomes: Sequence[Outcome], runs: Sequence[RunResult]) -> list[Cause]:
    """One cause for each way of failing, on each set of runs."""
    by_id = {run.run_id: run for run in runs}
    groups: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for place, outcome in enumerate(outcomes):
        if outcome.status == "FAIL":
            names = dict.fromkeys(by_id[run_id].run_name for run_id in outcome.evidence["run_ids"])
            groups[signature(outcome), tuple(names)].append(place)
    leads = Leads(outcomes, by_id)
    return [
        Cause(cause=cause, run_name=", ".join(names), outcomes=places, common=leads.of([outcomes[p] for p in places]))
        for (cause, names), places in groups.items()
    ]
