"""The search. Candidates are ordinary cells, trained in batches, since each start of Snakemake costs seconds."""

import contextlib
import itertools
import json
import operator
from collections.abc import Iterator, Sequence

from fltest._base.errors import ConfigError
from fltest.config.loading import config_from_data
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.fingerprint import Fingerprints
from fltest.pipeline.invoke import Options, train
from fltest.pipeline.plan import Plan
from fltest.records.reports import Outcome
from fltest.reporting.overview import Overview
from fltest.shrinking.case import Case, Step
from fltest.testing.causes import signature


def distinct_failures(plan: Plan) -> Iterator[tuple[Outcome, Case]]:
    """For each cause, its cheapest failure. A disagreement that a failed audit explains is left out."""
    assessor, testing = Assessor(plan), plan.config.testing
    overview = Overview([assessor.report(kind) for kind in plan.kinds])
    specs = {cell.spec.run_id: cell.spec for cell in plan.grid}
    explained = {run_id for run_id, audit in overview.audits.items() if audit.status == "FAIL"}

    def cost(outcome: Outcome) -> tuple[bool, int]:
        spec = specs[outcome.evidence["run_ids"][0]]
        return spec.model_name != "MLP", spec.num_clients * spec.num_rounds

    for failure in reversed(overview.failures):
        outcomes = [
            o for o in failure.outcomes if o.test_type == "audit" or explained.isdisjoint(o.evidence["run_ids"])
        ]
        outcomes = [outcome for outcome in outcomes if not specs[outcome.evidence["run_ids"][0]].app]
        if not outcomes:
            continue
        outcome = min(outcomes, key=cost)
        checks = {} if testing.audit.enabled else {"audit": {"enabled": False}}
        if outcome.test_type != "audit":
            block = "differential" if outcome.evidence["mode"] == "cross_framework" else "determinism"
            checks[block] = {key: outcome.evidence[key] for key in ("metric", "tolerance")}
        yield outcome, Case.of([specs[run_id] for run_id in outcome.evidence["run_ids"]], checks)


class Shrinker:
    """Searches for the simplest case that fails as `failure` does."""

    def __init__(self, plan: Plan, failure: Outcome, budget: int, options: Options, *, verbose: bool = False) -> None:
        self.failure = failure  # of the simplest case so far
        self.tried = 0
        self._plan, self._budget, self._options, self._verbose = plan, budget, options, verbose
        self._fingerprints = Fingerprints()
        self._verdicts: dict[str, Outcome | None] = {}

    @property
    def is_spent(self) -> bool:
        """Whether the budget of candidates is used up."""
        return self.tried >= self._budget

    def shrink(self, case: Case) -> Case:
        """The simplest case found from this one."""
        # First what makes every later candidate cheap: no simulator, and no round after the failing one.
        cheap = [steps[0] for steps in case.steps() if "engine" in steps[0]]
        if self.failure.evidence.get("round", case.knobs["num_rounds"]) < case.knobs["num_rounds"]:
            cheap.append({"num_rounds": self.failure.evidence["round"]})
        case = self._furthest(case, cheap)
        while not self.is_spent:
            choices = list(case.steps())
            # Every knob's boldest step comes first, in case the budget ends within this batch.
            self._try([case.after(step) for rank in itertools.zip_longest(*choices) for step in rank if step])
            held = [next((step for step in steps if self._verdict(case.after(step))), None) for steps in choices]
            if not any(held):
                break
            case = self._furthest(case, [step for step in held if step])
        self.failure = self._verdict(case) or self.failure
        return case

    def _furthest(self, case: Case, steps: Sequence[Step]) -> Case:
        """Steps that hold alone may not hold together: take the longest run of them that does."""
        candidates = [case.after(step) for step in itertools.accumulate(steps, operator.or_)][::-1]
        self._try(candidates)
        return next((candidate for candidate in candidates if self._verdict(candidate)), case)

    def _verdict(self, case: Case) -> Outcome | None:
        return self._verdicts.get(_key(case))

    def _try(self, cases: Sequence[Case]) -> None:
        plans = {}
        for case in cases:
            if _key(case) not in self._verdicts and not self.is_spent:
                self._verdicts[_key(case)] = None
                with contextlib.suppress(ConfigError):  # such as too few clients for the strategy
                    config = config_from_data(case.data(), self._plan.config._source)
                    plans[_key(case)] = Plan(config, "all", fingerprints=self._fingerprints)
                    self.tried += 1
        cells = {cell.folder: cell for plan in plans.values() for cell in plan.cells_for(*plan.kinds)}
        if missing := [cell for cell in cells.values() if not cell.stored()]:
            train(self._plan, missing, self._options, verbose=self._verbose, quiet=True)
        for key, plan in plans.items():
            outcomes = (outcome for kind in plan.kinds for outcome in Assessor(plan).report(kind).outcomes)
            same = (o for o in outcomes if o.status == "FAIL" and signature(o) == signature(self.failure))
            self._verdicts[key] = next(same, None)


def _key(case: Case) -> str:
    return json.dumps(case.data(), sort_keys=True)
