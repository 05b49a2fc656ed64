"""Rules that rank the clients afresh at each coordinate, unweighted (Yin et al. 2018)."""

from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.hooks import RunFacts
from fltest._base.model import Natural
from fltest.strategies.base import Round, Strategy


class Coordinatewise(Strategy):
    def dropped(self, num_clients: int) -> int:
        """How many values go from each end."""
        raise NotImplementedError

    def kept(self, values: np.ndarray) -> np.ndarray:
        cut = self.dropped(len(values))
        return np.sort(values, axis=0)[cut : len(values) - cut]

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return {name: self.kept(round.stack(name)).mean(axis=0) for name in round.model}, None


class Median(Coordinatewise):
    """The median, by coordinate."""

    def dropped(self, num_clients: int) -> int:
        return (num_clients - 1) // 2


class TrimmedMean(Coordinatewise):
    """The mean without the `trim` lowest and highest, by coordinate."""

    trim: Natural = 1

    def dropped(self, num_clients: int) -> int:
        return self.trim

    def clash(self, facts: RunFacts) -> str | None:
        if facts.num_clients <= 2 * self.trim:
            return f"trim {self.trim} needs num_clients of {2 * self.trim + 1} or more"
        return None
