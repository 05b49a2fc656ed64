"""The audit of one federation, a round at a time. It reads and writes no file."""

from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, conform, digest, layout_problem
from fltest._base.rounds import ClientId, Round, Told
from fltest.audit.attendance import check_instructions, check_participation, check_received, check_replies
from fltest.audit.diagnosis import Mismatch, diagnose
from fltest.audit.gaps import Gap, gaps
from fltest.records.findings import Audit, Finding
from fltest.strategies import Strategy
from fltest.strategies._bounds import Expectation

# Sums of squares overflow float32 from about here, in any framework.
DIVERGED = 1e15


class Auditor:
    """Judges rounds in order against a definition, and gathers the verdict in `audit`."""

    def __init__(self, strategy: Strategy, initial: Weights, settings: Told) -> None:
        self.audit = Audit()
        self.expected: Weights | None = None  # for the last round, if its aggregate was wrong
        self._strategy = strategy
        self._template = initial
        self._settings = {**settings, **strategy.told()}
        self._earlier: dict[str, int | None] = {}
        self._previous: int | None = None
        self._shards: dict[str, ClientId] = {}
        self._state: Any = None
        self._state_is_lost = False

    def check(self, round: Round) -> None:
        """Audit the next round. Only the first finding is kept and explained."""
        self.expected = None
        if layout_problem(round.model, self._template):
            return  # the round before has failed for it
        answered = replace(round, replies=[reply for reply in round.replies if reply.status == "ok"])
        with np.errstate(all="ignore"):
            if finding := check_participation(round.number, round.deliveries, round.drawn) or check_replies(answered):
                self.audit.finding = self.audit.finding or finding
                return
            finding = self.audit.finding or self._check_delivery(round)
            aggregation = self._check_aggregate(answered, explain=finding is None)
        self.audit.finding = finding or aggregation
        self._earlier.setdefault(digest(conform(round.model, self._template)), self._previous)
        self._previous = round.number

    def _check_delivery(self, round: Round) -> Finding | None:
        finding = check_instructions(round, self._settings, self._shards)
        for delivery in round.deliveries:
            finding = finding or check_received(round, delivery, self._template, self._earlier)
        return finding

    def _check_aggregate(self, round: Round, *, explain: bool) -> Finding | None:
        number = round.number
        if problem := layout_problem(round.result, self._template):
            message = f"in the new global model, {problem[1]}"
            return Finding(round=number, stage="aggregation", cause="wrong_layout", message=message, tensor=problem[0])
        if self._state_is_lost or any(map(_has_diverged, [round.model, *(reply.arrays for reply in round.replies)])):
            self._note_divergence(number)
            return None
        if broken := [name for name, array in round.result.items() if not np.isfinite(array).all()]:
            message = f"the clients sent finite values, and the framework made {broken[0]} non-finite"
            return Finding(round=number, stage="health", cause="non_finite", message=message, tensor=broken[0])
        expected, measured = self._closest(round)
        self._state = expected.state
        self.audit.error_over_bound[number] = measured[0].ratio
        failing = [gap for gap in measured if not gap.ratio <= 1]
        if not failing or not explain:
            return None
        self.expected = expected.value
        return diagnose(Mismatch(strategy=self._strategy, round=round, expected=expected, failing=failing))

    def _closest(self, round: Round) -> tuple[Expectation, list[Gap]]:
        best = None
        for expected in self._strategy.expectations(round, self._state):
            measured = gaps(round, expected)
            if best is None or measured[0].ratio < best[1][0].ratio:
                best = expected, measured
            if measured[0].ratio <= 1:
                break
        assert best is not None
        return best

    def _note_divergence(self, number: int) -> None:
        self._state_is_lost = self._strategy.has_state
        if not self.audit.warnings and self.audit.finding is None:
            self.audit.warnings.append(
                f"training diverged on its own in round {number}: a client sent huge or non-finite "
                "values, and aggregation is not checked where they enter"
            )


def _has_diverged(weights: Weights) -> bool:
    return any(array.size and not -DIVERGED < array.min() <= array.max() < DIVERGED for array in weights.values())
