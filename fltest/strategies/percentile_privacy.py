"""Sharing only the largest part of an update (Shokri and Shmatikov 2015), as NVFlare's PercentilePrivacy does."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fltest._base.arrays import Weights, flatten, update_of
from fltest._base.model import Positive
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, UndefinedError, mean_bound, size_of, sum_bound
from fltest.strategies._causes import (
    FILTER_SKIPPED,
    SCALAR_NOT_CLIPPED,
)
from fltest.strategies._definition import Mistake, Strategy
from fltest.strategies._precision import coarsest, precision_of


class PercentilePrivacy(Strategy):
    """An update's values below the `percentile` of their sizes become 0, and the rest are cut to ±γ·count. FedAvg."""

    percentile: Annotated[float, Field(ge=0, le=100)] = 10.0
    gamma: Positive = 0.01

    def _expectation(self, round: Round, filtered: list[str]) -> Expectation:
        value, bound = round.mean(round.shares), mean_bound(round, round.shares)
        value |= {name: round.model[name].astype(np.float64) for name in filtered}
        count = len(round.replies)
        bound |= {name: sum_bound(count, size_of(round.model[name]), precision_of(round, name)) for name in filtered}
        blur = 4 * coarsest(round).epsilon
        for share, reply in zip(round.shares, round.replies, strict=True):
            update = {name: update_of(reply.arrays[name], round.model[name]) for name in round.model}
            cutoff = np.percentile(np.abs(flatten(update, update)), self.percentile)
            for name in filtered if share else ():
                size, limit = np.abs(update[name]), self.gamma * reply.weight
                part = share * np.clip(update[name], -limit, limit)
                value[name] = value[name] + np.where(size < cutoff, 0, part)
                # Rounding decides on which side of the cutoff a value right at it falls.
                is_open = np.abs(size - cutoff) <= blur * cutoff
                bound[name] = bound[name] + np.abs(part) * np.where(
                    is_open, 1, (count + 3) * precision_of(round, name).epsilon
                )
        return Expectation(value=value, bound=bound)

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return self._expectation(round, round.layout.floats).value, None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        if not all(np.isfinite(round.stack(name) - round.model[name]).all() for name in round.model):
            raise UndefinedError("an update that is not finite has no percentile")
        yield self._expectation(round, round.layout.floats)

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        other = self._expectation(round, [name for name in round.layout.floats if round.model[name].ndim])
        yield Mistake(SCALAR_NOT_CLIPPED, "a 0-d tensor passed the filter as it was", other.value, other.bound)
        plain = self._expectation(round, [])
        yield Mistake(FILTER_SKIPPED, "the updates were averaged without being filtered", plain.value, plain.bound)
