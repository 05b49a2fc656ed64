"""Is what secure aggregation hands to the strategy the weighted mean of the replies before masking?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fltest._base.arrays import layout_problem, tensor_name
from fltest._base.causes import WRONG_MODEL, Cause
from fltest._base.rounds import Round
from fltest.checks._check import RoundCheck, Rounds
from fltest.diagnosis.aggregates import Aggregates
from fltest.diagnosis.large import aggregates_for
from fltest.records.findings import Audit, Finding
from fltest.strategies._bounds import UndefinedError
from fltest.strategies.secure_aggregation import SecureAggregation

CUT_BEFORE_MASKING = Cause(
    "cut_before_masking",
    "Secure aggregation cut the weighted models to its range, so its result is not their mean.",
    WRONG_MODEL,
    "Raise `max_weight` or `clipping_range`, until each value times examples ÷ `max_weight` is within the range.",
)


class SecureSum(RoundCheck):
    """The strategy then gets that mean in the place of each reply, and the other checks judge what it does with it."""

    order, stage = 45, "aggregation"

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds)
        self._sums: Aggregates | None = None

    def look_at(self, round: Round) -> Iterator[Finding]:
        if not round.unmasked:
            return
        if any(layout_problem(reply.arrays, round.model) for reply in round.unmasked):
            raise UndefinedError("the replies before masking have other tensors than the model")
        definition, initial = SecureAggregation.model_construct(**round.masking), self.rounds.initial  # type: ignore[arg-type]
        if self._sums is None:
            self._sums = aggregates_for(definition, initial, self.rounds.lineage)
        summed = replace(round, replies=round.unmasked, result=dict(round.replies[0].arrays))
        self._sums.look_at(summed)
        if round.number in self._sums.error_over_bound:
            yield from self._check_range(summed, definition)

    def _check_range(self, round: Round, definition: SecureAggregation) -> Iterator[Finding]:
        """The definition cuts the values as Flower does, so its result is compared with the mean that was meant."""
        expected, mean = next(definition.expectations(round, None)), round.mean(round.shares)
        for name in round.layout.floats:
            gap = np.abs(expected.value[name] - mean[name])
            if (gap > expected.bound[name]).any():
                message = (
                    f"it cut {tensor_name(name)} to ±{definition.clipping_range:g} after scaling it by "
                    f"up to {round.weights.max():g} examples ÷ max_weight {definition.max_weight:g}"
                )
                error, bound = float(gap.max()), float(np.ravel(expected.bound[name])[gap.argmax()])
                yield self.finding(round, CUT_BEFORE_MASKING, message, tensor=name, error=error, bound=bound)
                return

    def report(self, audit: Audit) -> Sequence[Finding]:
        if self._sums is None:
            return []
        audit.inconclusive |= self._sums.unjudged
        found = [*self._sums.findings, *self.findings]
        if judged := not found and len(self._sums.error_over_bound.keys() - self._sums.unjudged.keys()):
            audit.notes.append(
                f"in {judged} round(s), the secure sum is the weighted mean of the replies before masking, "
                "within the quantisation"
            )
        return [finding.model_copy(update={"place": "Flower's secure aggregation"}) for finding in found]
