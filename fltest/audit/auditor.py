"""The audit of one federation, a round at a time. It reads and writes no file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, layout_problem
from fltest._base.rounds import Reply, Round
from fltest.audit.attendance import check_participation, check_replies
from fltest.audit.comparison import Comparison
from fltest.audit.delivery import DeliveryCheck
from fltest.audit.diagnosis import diagnose
from fltest.audit.doubts import doubt
from fltest.audit.evaluation import check_evaluation
from fltest.audit.failures import changed_without_replies, is_unchanged, with_unusable, wrong_layout
from fltest.audit.health import check_constants, check_health
from fltest.audit.lineage import Lineage
from fltest.audit.sampling import SamplingCheck
from fltest.audit.steps import StepSearch
from fltest.audit.training import check_training, training_doubt
from fltest.audit.warnings import Warnings
from fltest.records.findings import Audit, Finding
from fltest.strategies import Strategy
from fltest.strategies._bounds import Expectation, UndefinedError
from fltest.strategies._constants import Masks, set_aside_constants
from fltest.strategies._formula import Formula
from fltest.trace.format import Header

_FAILURES = ("failed", "malformed")


class Auditor:
    """Judges rounds in order against a definition, and gathers the verdict in `audit`."""

    def __init__(self, strategy: Strategy, initial: Weights, header: Header) -> None:
        self.audit = Audit()
        self.expected: Weights | None = None  # for the last round, if its aggregate was wrong
        self.strategy, self._initial, self._header = strategy, initial, header
        self._sampling = SamplingCheck(header)
        self._lineage, self._steps = Lineage(initial), StepSearch(strategy)
        self._delivery = DeliveryCheck(strategy, initial, header, self._lineage)
        self._warnings = Warnings(strategy, initial)
        self._state: Any = None
        self._state_lost_in: int | None = None
        self._skipped: list[int] = []  # although they had replies
        self._has_compared = False

    def check(self, round: Round) -> None:
        """Audit the next round."""
        self.expected = None
        with np.errstate(all="ignore"):
            try:
                for finding in self._findings(round):
                    self.audit.add(finding)
            except UndefinedError as error:
                self.audit.inconclusive[round.number] = str(error)
                if self.strategy.has_state and self._state_lost_in is None:
                    self._state_lost_in = round.number
        if not layout_problem(round.model, self._initial):
            self._lineage.add(round)
        for number in self._skipped:
            self.audit.inconclusive[number] = "the server skipped every round, so its formula was never tested"
            if self._has_compared:
                del self.audit.inconclusive[number]
        self.audit.warnings, self.audit.notes = self._warnings.all(), [*self._delivery.notes(), *self._sampling.notes()]

    def allowed(self, round: Round) -> list[Expectation]:
        """What the definition allows for the next round, with the constants in their places. It is not judged."""
        if not (usable := [reply for reply in round.replies if reply.status == "ok"]):
            return [Expectation(value=round.model, bound={name: np.zeros(a.shape) for name, a in round.model.items()})]
        cleared, constants = set_aside_constants(self.strategy.counted(replace(round, replies=usable)))

        def whole(value: Weights) -> Weights:
            return value | {name: np.where(mask, round.model[name], value[name]) for name, mask in constants.items()}

        with np.errstate(all="ignore"):
            return [replace(one, value=whole(one.value)) for one in self.strategy.expectations(cleared, self._state)]

    def type_warnings(self) -> list[str]:
        """Those of the warnings that are about the server, whatever its inputs."""
        return self._warnings.of_types()

    def _findings(self, round: Round) -> Iterator[Finding]:
        if layout_problem(round.model, self._initial):
            raise UndefinedError("the previous global model has other tensors than the initial one")
        yield from self._sampling.check(round)
        answered = replace(round, replies=[reply for reply in round.replies if reply.status == "ok"])
        if finding := check_participation(round.number, round.deliveries, round.drawn) or check_replies(answered):
            yield finding
            raise UndefinedError("its replies cannot be aggregated")
        yield from self._delivery.check(round)
        yield from check_training(round)
        if reason := training_doubt(round):
            self.audit.inconclusive[round.number] = reason
        if finding := wrong_layout(round, self._initial):
            yield finding
            raise UndefinedError("its result has other tensors than the model")
        if self._header.evaluates:
            yield from check_evaluation(round, self._header.clients or [], self._initial)
        unusable = [reply for reply in round.replies if reply.status != "ok"]
        if unusable and self._is_rightly_skipped(round, len(answered.replies)):
            self.audit.error_over_bound[round.number] = 0.0
        elif unusable and not answered.replies:
            yield changed_without_replies(round, self._initial)
        else:
            yield from self._check_aggregate(self.strategy.counted(answered), unusable)

    def _is_rightly_skipped(self, round: Round, usable: int) -> bool:
        """A user's own server may be set to accept no failure."""
        counts, has_failure = (usable, len(round.replies)), any(one.status in _FAILURES for one in round.replies)
        may_skip = self.strategy.must_skip(*counts) or (
            has_failure and (self.strategy.may_skip(*counts) or self._header.settings_may_change)
        )
        if not may_skip or not is_unchanged(round, self._initial):
            return False
        if usable:
            self._skipped.append(round.number)
            self._warnings.add_skipped(round.number, *counts)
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
        self._warnings.look_at(round)
        yield from check_constants(whole, constants, is_robust=strategy.is_robust)
        if self._state_lost_in is not None:
            raise UndefinedError(f"the server's state is unknown since round {self._state_lost_in}")
        comparison = self._closest(round, constants)
        if comparison.failing and (finding := self._unusable_counted(round, constants, unusable)):
            self.expected = comparison.expected.value
            yield finding
            raise UndefinedError("it counted a reply that it must not")
        self._state, self._has_compared = comparison.expected.state, True
        findings = list(check_health(comparison))
        findings += diagnose(strategy, comparison, self._lineage) if comparison.failing else []
        self._steps.look_at(whole, findings, is_noisy=bool(comparison.expected.noise))
        yield from findings
        if not comparison.is_empty:
            self.audit.error_over_bound[round.number] = comparison.ratio
            self._warnings.look_at_comparison(comparison)
        if comparison.failing:
            self.expected = comparison.expected.value
        elif any(np.isfinite(whole.result[name][mask]).any() for name, mask in constants.items()):
            self.audit.inconclusive[round.number] = "the server put numbers where no reply has one"
        elif not comparison.broken and (reason := doubt(comparison)):
            self.audit.inconclusive[round.number] = reason

    def _unusable_counted(self, round: Round, constants: Masks, unusable: list[Reply]) -> Finding | None:
        """A finding if the result is the formula's with these replies, in every tensor that they have right."""
        spoilt = {problem[0] for one in unusable if one.arrays and (problem := layout_problem(one.arrays, round.model))}
        # A user's formula keeps its state on itself, so it cannot be asked twice.
        for cause, message, widened in () if isinstance(self.strategy, Formula) else with_unusable(round, unusable):
            if all(gap.tensor in spoilt for gap in self._closest(self.strategy.counted(widened), constants).failing):
                return Finding(round=round.number, stage="aggregation", cause=cause, message=message, reproduced=True)
        return None

    def _closest(self, round: Round, constants: Masks) -> Comparison:
        def distance(one: Comparison) -> tuple[bool, bool, bool, bool, float]:
            return bool(one.failing), bool(one.broken), bool(one.unjudged), bool(one.expected.doubt), one.ratio

        best = None
        for expected in self.strategy.expectations(round, self._state):
            comparison = Comparison(round, expected, constants, may_pass_on=not self.strategy.is_robust)
            best = comparison if best is None else min(best, comparison, key=distance)
            if not any(distance(best)[:3]):
                break
        assert best is not None
        return best
