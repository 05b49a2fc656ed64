"""Krum (Blanchard et al. 2017)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.causes import Cause
from fltest._base.model import Natural
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, weighted_mean
from fltest.strategies._causes import (
    COUNTERS_IN_DISTANCE,
    WEIGHTED_BY_EXAMPLES,
)
from fltest.strategies._definition import Mistake, Strategy
from fltest.strategies._distances import (
    SAYS_COUNTERS,
    SAYS_WEIGHTED,
    best_scored,
    by_content,
    krum_scores,
    plain_shares,
    require_few_faults,
    squared_distances,
)


class Krum(Strategy):
    """The client with the least summed squared distance to its n − f − 2 nearest."""

    is_robust = True
    is_weighted = False

    num_byzantine: Natural = 1

    def selected(self, num_clients: int) -> int:
        """How many replies are averaged."""
        return 1

    def too_few(self, num_clients: int) -> str | None:
        if num_clients < self.num_byzantine + 3:
            return f"num_byzantine {self.num_byzantine} needs num_clients of {self.num_byzantine + 3} or more"
        if self.selected(num_clients) > num_clients:
            return "num_selected exceeds num_clients"
        return None

    def _shares(self, round: Round) -> np.ndarray:
        places = by_content(round)
        scores = krum_scores(squared_distances(round, round.layout.floats), places, self.num_byzantine)
        best = np.argsort(scores, kind="stable")[: self.selected(len(places))]
        return plain_shares([places[rank] for rank in best], len(places))

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return round.mean(self._shares(round)), None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        require_few_faults(round, self.num_byzantine)
        for shares, doubt in self._choices(round, round.layout.floats):
            yield replace(weighted_mean(round, shares), doubt=doubt)

    def _choices(self, round: Round, names: Sequence[str]) -> Iterator[tuple[np.ndarray, str | None]]:
        """The shares of each choice that ties for the best, and any doubt about it."""
        size = len(round.replies)
        for places, doubt in best_scored(round, names, self.num_byzantine, self.selected(size)):
            yield plain_shares(places, size), doubt

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        def mistake(cause: Cause, message: str, weights: np.ndarray) -> Iterator[Mistake]:
            if weights.any():
                mean = weighted_mean(round, weights / weights.sum())
                yield Mistake(cause, message, mean.value, mean.bound)

        floats, everything = round.layout.floats, list(round.model)
        for shares, _ in self._choices(round, floats):
            yield from mistake(WEIGHTED_BY_EXAMPLES, SAYS_WEIGHTED, shares * round.weights)
        for shares, _ in self._choices(round, everything) if len(floats) < len(everything) else ():
            yield from mistake(COUNTERS_IN_DISTANCE, SAYS_COUNTERS, shares)
            message = f"{SAYS_COUNTERS}, and the chosen clients were weighted by examples"
            yield from mistake(COUNTERS_IN_DISTANCE, message, shares * round.weights)
