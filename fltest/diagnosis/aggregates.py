"""Comparing the aggregates of one run with one definition, a round at a time.

The definition gives the expected model, and a bound for each of its elements. A result beyond that is diagnosed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, layout_problem
from fltest._base.rounds import Reply, Round
from fltest.diagnosis.comparison import Comparison
from fltest.diagnosis.doubts import doubt
from fltest.diagnosis.explanations import diagnose
from fltest.diagnosis.failures import changed_without_replies, is_unchanged, with_unusable
from fltest.diagnosis.health import breakage, check_constants, health_finding
from fltest.diagnosis.lineage import Lineage
from fltest.diagnosis.steps import StepSearch
from fltest.diagnosis.warnings import Warnings
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.strategies._bounds import Expectation, UndefinedError
from fltest.strategies._constants import Masks, set_aside_constants
from fltest.strategies._formula import Formula

_FAILURES = ("failed", "malformed")


class Aggregates:
    """Follows the definition's state, and gathers the `findings`, each round's error and the rounds left `unjudged`."""

    def __init__(
        self, strategy: Strategy, initial: Weights, lineage: Lineage, *, clients_clip: bool, may_refuse_failures: bool
    ) -> None:
        self.strategy, self.warnings = strategy, Warnings(strategy, initial, clients_clip=clients_clip)
        self.findings: list[Finding] = []
        self.error_over_bound: dict[int, float | None] = {}
        self.unjudged: dict[int, str] = {}
        self._expected: Weights | None = None
        self._initial, self._lineage, self._may_refuse_failures = initial, lineage, may_refuse_failures
        self._steps = StepSearch(strategy)
        self._state: Any = None
        self._state_lost_in: int | None = None
        self._skipped: list[int] = []  # although they had replies
        self._compared_in: int | None = None  # the last round whose result was compared with the definition's

    @property
    def expected(self) -> Weights | None:
        """What the definition gives for the last round, if its aggregate was wrong."""
        return self._expected

    def look_at(self, round: Round) -> None:
        """Judge the next round, whose replies and result have the model's tensors unless they are marked otherwise."""
        self._expected = None
        try:
            for finding in self._findings(round):
                self.findings.append(finding)
        except UndefinedError as error:
            self.skip(round, str(error))
        for number in self._skipped:
            self.unjudged[number] = "the server skipped every round, so its formula was never tested"
            if self._compared_in is not None:
                del self.unjudged[number]

    def skip(self, round: Round, reason: str) -> None:
        """Leave a round unjudged. After that, the state of a server that has one is unknown."""
        self.unjudged[round.number] = reason
        if self.strategy.has_state and self._state_lost_in is None:
            self._state_lost_in = round.number

    def allowed(self, round: Round) -> list[Expectation]:
        """Return what the definition allows for the next round, with its constants in place. Nothing is judged."""
        if not (usable := [reply for reply in round.replies if reply.status == "ok"]):
            return [Expectation(value=round.model, bound={name: np.zeros(a.shape) for name, a in round.model.items()})]
        cleared, constants = set_aside_constants(self.strategy.counted(replace(round, replies=usable)))

        def whole(value: Weights) -> Weights:
            return value | {name: np.where(mask, round.model[name], value[name]) for name, mask in constants.items()}

        with np.errstate(all="ignore"):
            return [replace(one, value=whole(one.value)) for one in self.strategy.expectations(cleared, self._state)]

    def _findings(self, round: Round) -> Iterator[Finding]:
        answered = replace(round, replies=[reply for reply in round.replies if reply.status == "ok"])
        unusable = [reply for reply in round.replies if reply.status != "ok"]
        if unusable and self._is_rightly_skipped(round, len(answered.replies)):
            self.error_over_bound[round.number] = 0.0
        elif unusable and not answered.replies:
            yield changed_without_replies(round, self._initial)
        else:
            yield from self._check_aggregate(self.strategy.counted(answered), unusable)

    def _is_rightly_skipped(self, round: Round, usable: int) -> bool:
        """A user's own server may be set to accept no failure."""
        counts, has_failure = (usable, len(round.replies)), any(one.status in _FAILURES for one in round.replies)
        may_skip = self.strategy.must_skip(*counts) or (
            has_failure and (self.strategy.may_skip(*counts) or self._may_refuse_failures)
        )
        if not may_skip or not is_unchanged(round, self._initial):
            return False
        if usable:
            self._skipped.append(round.number)
            self.warnings.add_skipped(round.number, *counts)
        return True

    def _check_aggregate(self, whole: Round, unusable: list[Reply]) -> Iterator[Finding]:
        strategy = self.strategy
        if not whole.replies or (strategy.is_weighted and not whole.weights.any()):
            raise UndefinedError("no reply has any weight")
        if reason := strategy.too_few(len(whole.replies)):
            raise UndefinedError(f"{len(whole.replies)} clients replied, and {reason}")
        if lacking := [name for name in strategy.extra_names for reply in whole.replies if name not in reply.extras]:
            raise UndefinedError(f"a reply lacks the extra `{lacking[0]}`")
        round, constants = set_aside_constants(whole)
        for cause, message in strategy.leaks(round):
            yield Finding(round=round.number, stage="privacy", cause=cause, message=message, reproduced=True)
        self.warnings.look_at(round)
        yield from check_constants(whole, constants, is_robust=strategy.is_robust)
        if self._state_lost_in is not None:
            raise UndefinedError(f"the server's state is unknown since round {self._state_lost_in}")
        comparison = closest(self.strategy, self._state, round, constants)
        if comparison.failing and (finding := self._unusable_counted(round, constants, unusable)):
            self._expected = comparison.expected.value
            yield finding
            raise UndefinedError("it counted a reply that it must not")
        self._state, self._compared_in = comparison.expected.state, round.number
        findings = [health_finding(round, broken)] if (broken := breakage(comparison)) else []
        findings += diagnose(strategy, comparison, self._lineage) if comparison.failing else []
        self._steps.look_at(whole, findings, is_noisy=bool(comparison.expected.noise))
        yield from findings
        if not comparison.is_empty:
            self.error_over_bound[round.number] = comparison.ratio
            self.warnings.look_at_comparison(comparison)
        if comparison.failing:
            self._expected = comparison.expected.value
        elif any(np.isfinite(whole.result[name][mask]).any() for name, mask in constants.items()):
            self.unjudged[round.number] = "the server put numbers where no reply has one"
        elif not comparison.broken and (reason := doubt(comparison)):
            self.unjudged[round.number] = reason

    def _unusable_counted(self, round: Round, constants: Masks, unusable: list[Reply]) -> Finding | None:
        """A finding if the result is the formula's with these replies, in every tensor that they have right."""
        spoilt = {problem[0] for one in unusable if one.arrays and (problem := layout_problem(one.arrays, round.model))}
        # A user's formula keeps its state on itself, so it cannot be asked twice.
        for cause, message, widened in () if isinstance(self.strategy, Formula) else with_unusable(round, unusable):
            if all(
                gap.tensor in spoilt
                for gap in closest(self.strategy, self._state, self.strategy.counted(widened), constants).failing
            ):
                return Finding(round=round.number, stage="aggregation", cause=cause, message=message, reproduced=True)
        return None


def closest(strategy: Strategy, state: Any, round: Round, constants: Masks) -> Comparison:
    """Compare a round's result with the nearest model that the definition allows."""

    def distance(one: Comparison) -> tuple[bool, bool, bool, bool, float]:
        return bool(one.failing), bool(one.broken), bool(one.unjudged), bool(one.expected.doubt), one.ratio

    best = None
    for expected in strategy.expectations(round, state):
        comparison = Comparison(round, expected, constants, may_pass_on=not strategy.is_robust)
        best = comparison if best is None else min(best, comparison, key=distance)
        if not any(distance(best)[:3]):
            break
    assert best is not None
    return best
