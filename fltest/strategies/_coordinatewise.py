"""What rules share that rank the clients afresh at each coordinate, unweighted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, sum_bound
from fltest.strategies._definition import Strategy


class Coordinatewise(Strategy):
    """The mean of the values that are left when both ends are dropped."""

    is_robust = True

    def dropped(self, num_clients: int) -> int:
        """How many values go from each end."""
        raise NotImplementedError

    def _kept(self, values: np.ndarray) -> np.ndarray:
        cut = self.dropped(len(values))
        return np.sort(values, axis=0)[cut : len(values) - cut]

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return {name: self._kept(round.stack(name)).mean(axis=0) for name in round.model}, None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        value, bound = {}, {}
        for name in round.model:
            # Sized by the values kept: an attacker's outlier must not widen the bound.
            kept = self._kept(round.stack(name))
            value[name] = kept.mean(axis=0)
            bound[name] = sum_bound(len(kept), np.abs(kept).mean(axis=0) + np.abs(round.model[name]))
        yield Expectation(value=value, bound=bound)
