"""The audit of one federation, a round at a time. It reads and writes no file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, layout_problem
from fltest._base.rounds import Round
from fltest.audit.attendance import check_participation, check_replies
from fltest.audit.comparison import Comparison
from fltest.audit.delivery import DeliveryCheck
from fltest.audit.diagnosis import diagnose
from fltest.audit.doubts import doubt
from fltest.audit.health import check_constants, check_health
from fltest.audit.warnings import Warnings
from fltest.records.findings import Audit, Finding
from fltest.strategies import Strategy
from fltest.strategies._bounds import Expectation, UndefinedError
from fltest.strategies._constants import Masks, set_aside_constants
from fltest.trace.format import Header


class Auditor:
    """Judges rounds in order against a definition, and gathers the verdict in `audit`."""

    def __init__(self, strategy: Strategy, initial: Weights, header: Header) -> None:
        self.audit = Audit()
        self.expected: Weights | None = None  # for the last round, if its aggregate was wrong
        self.strategy, self._initial = strategy, initial
        self._delivery = DeliveryCheck(strategy, initial, header)
        self._warnings = Warnings(strategy, initial)
        self._state: Any = None
        self._state_lost_in: int | None = None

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
        self.audit.warnings, self.audit.notes = self._warnings.all(), self._delivery.notes()

    def allowed(self, round: Round) -> list[Expectation]:
        """What the definition allows for the next round, with the constants in their places. It is not judged."""
        cleared, constants = set_aside_constants(round)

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
        answered = replace(round, replies=[reply for reply in round.replies if reply.status == "ok"])
        if finding := check_participation(round.number, round.deliveries, round.drawn) or check_replies(answered):
            yield finding
            raise UndefinedError("its replies cannot be aggregated")
        yield from self._delivery.check(round)
        if problem := layout_problem(round.result, self._initial):
            message = f"in the new global model, {problem[1]}"
            yield Finding(
                round=round.number, stage="aggregation", cause="wrong_layout", message=message, tensor=problem[0]
            )
            raise UndefinedError("its result has other tensors than the model")
        yield from self._check_aggregate(answered)

    def _check_aggregate(self, whole: Round) -> Iterator[Finding]:
        strategy = self.strategy
        if not whole.replies or (strategy.is_weighted and not whole.weights.any()):
            raise UndefinedError("no reply has any weight")
        if reason := strategy.too_few(len(whole.replies)):
            raise UndefinedError(f"{len(whole.replies)} clients replied, and {reason}")
        round, constants = set_aside_constants(whole)
        self._warnings.look_at(round)
        yield from check_constants(whole, constants, is_robust=strategy.is_robust)
        if self._state_lost_in is not None:
            raise UndefinedError(f"the server's state is unknown since round {self._state_lost_in}")
        comparison = self._closest(round, constants)
        self._state = comparison.expected.state
        yield from check_health(comparison)
        if not comparison.is_empty:
            self.audit.error_over_bound[round.number] = comparison.ratio
            self._warnings.look_at_comparison(comparison)
        if comparison.failing:
            self.expected = comparison.expected.value
            yield from diagnose(strategy, comparison)
        elif any(np.isfinite(whole.result[name][mask]).any() for name, mask in constants.items()):
            self.audit.inconclusive[round.number] = "the server put numbers where no reply has one"
        elif not comparison.broken and (reason := doubt(comparison)):
            self.audit.inconclusive[round.number] = reason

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
