"""Comparing the aggregates of a large model with a definition that treats each element by itself.

A sample of every tensor is compared and diagnosed as a small model is. All elements are then compared too, a slice at a
time and on several cores, so the memory that it takes does not grow with the model or with the clients.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, only, tensor_name
from fltest._base.mapped import spilled
from fltest._base.rounds import Round
from fltest._base.threads import in_threads
from fltest.diagnosis.aggregates import Aggregates, closest
from fltest.diagnosis.comparison import Gap
from fltest.diagnosis.doubts import doubt
from fltest.diagnosis.explanations import UNEXPLAINED
from fltest.diagnosis.health import Breakage, breakage, check_constants, health_finding
from fltest.diagnosis.lineage import Lineage
from fltest.diagnosis.parts import Slice, in_rows, is_large, sample_if_large, sliced, slices_of, thinned, with_models
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.strategies._constants import set_aside_constants


@dataclass(frozen=True)
class _Compared:
    """What one slice has shown."""

    gaps: list[Gap]
    lost_constants: list[Finding]
    broken: Breakage | None
    doubt: str | None
    state: Any


class LargeAggregates(Aggregates):
    """What it inherits is about the sample, until `look_at` has added what the slices show."""

    def __init__(self, strategy: Strategy, initial: Weights, *, clients_clip: bool, may_refuse_failures: bool) -> None:
        sample = sample_if_large(initial)
        super().__init__(
            strategy, sample, Lineage(sample), clients_clip=clients_clip, may_refuse_failures=may_refuse_failures
        )
        self._states: list[Any] = [None for _ in slices_of(initial)]
        self._names = list(initial)  # in the order of the slices
        self._last: tuple[Round, list[Any]] | None = None  # a round whose aggregate was wrong, and the states before it
        self.needs_to_fit = False  # it is only a candidate, so a sample that departs settles it

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint comes after the failing round's arrays have been written, so it need not hold that round."""
        return vars(self) | {"_last": None}

    def look_at(self, round: Round) -> None:
        known, self._last = len(self.findings), None
        super().look_at(sample := with_models(round, partial(thinned, tensors=len(self._names))))
        self._lineage.add(sample)
        usable = [reply for reply in round.replies if reply.status == "ok"]
        departs, is_compared = super().expected is not None, self._compared_in == round.number
        if (departs and self.needs_to_fit) or not (departs or is_compared):
            return
        whole = self.strategy.counted(replace(round, replies=usable))
        if not is_compared:  # the server counted a reply that it must not, which needs no closer look
            self._last = whole, self._states
            return
        rows = with_models(whole, in_rows)
        compared = in_threads(partial(self._compare, rows), self._with_slices(rows, self._states))
        worst = max((gap for one in compared for gap in one.gaps), key=lambda gap: np.nan_to_num(gap.ratio, nan=np.inf))
        if departs or not worst.ratio <= 1:
            self._last = whole, self._states
        self._states = [one.state for one in compared]
        self.warnings.look_at(whole)
        of_sample = [one for one in self.findings[known:] if one.stage != "health"]
        self.findings[known:] = [*self._health(whole, compared), *of_sample]
        if round.number in self.error_over_bound or worst.ratio:
            self.error_over_bound[round.number] = worst.ratio
        if not departs and not worst.ratio <= 1:
            self.findings.append(_beyond_the_sample(round, worst))
        elif not departs and (reason := next(filter(None, (one.doubt for one in compared)), None)):
            self.unjudged.setdefault(round.number, reason)

    def _with_slices(self, round: Round, states: list[Any]) -> list[tuple[Slice, Any]]:
        return list(zip(slices_of(only(round.model, self._names)), states, strict=True))

    def _compare(self, rows: Round, slice_with_state: tuple[Slice, Any]) -> _Compared:
        part, state = slice_with_state
        with np.errstate(all="ignore"):
            round, constants = set_aside_constants(whole := sliced(rows, part))
            comparison = closest(self.strategy, state, round, constants)
            is_doubted = comparison.unjudged and not comparison.is_empty
            return _Compared(
                comparison.gaps[:1],
                list(check_constants(whole, constants, is_robust=self.strategy.is_robust)),
                breakage(comparison),
                doubt(comparison) if is_doubted else None,
                comparison.expected.state and spilled(comparison.expected.state),
            )

    def _health(self, round: Round, compared: list[_Compared]) -> Iterator[Finding]:
        yield from [finding for one in compared for finding in one.lost_constants][:1]
        if broken := [one.broken for one in compared if one.broken]:
            count, came_through = sum(one.elements for one in broken), all(one.came_through for one in broken)
            yield health_finding(round, Breakage(broken[0].tensor, count, came_through))

    @property
    def expected(self) -> Weights | None:
        """It is computed when it is asked for, a tensor at a time."""
        if self._last is None:
            return None
        (round, states), model = self._last, Weights()
        rows, open_rows = with_models(round, in_rows), Weights()
        for part, state in self._with_slices(round, states):
            with np.errstate(all="ignore"):
                value = closest(self.strategy, state, *set_aside_constants(sliced(rows, part))).expected.value
            for name, place in part.items():
                like = round.model[name]
                open_rows.setdefault(name, np.empty(like.size))[place] = value[name]
                if (place.stop or like.size) >= like.size:
                    model[name] = spilled(open_rows.pop(name).reshape(like.shape))
        return {name: model[name] for name in round.model}


def _beyond_the_sample(round: Round, gap: Gap) -> Finding:
    return Finding(
        round=round.number,
        stage="aggregation",
        cause=UNEXPLAINED,
        message=f"a few elements of {tensor_name(gap.tensor)} are off, by up to {gap.error:.3g} "
        f"(the bound is {gap.bound:.3g}), while a sample of all tensors is right",
        tensor=gap.tensor,
        error=gap.error,
        bound=gap.bound,
    )


def aggregates_for(
    strategy: Strategy,
    initial: Weights,
    lineage: Lineage,
    *,
    clients_clip: bool = False,
    may_refuse_failures: bool = False,
) -> Aggregates:
    """Return what compares a server's aggregates with a definition: in slices, where the model is large."""
    options = {"clients_clip": clients_clip, "may_refuse_failures": may_refuse_failures}
    if strategy.is_elementwise and is_large(initial):
        return LargeAggregates(strategy, initial, **options)
    return Aggregates(strategy, initial, lineage, **options)
