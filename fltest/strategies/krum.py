"""Krum (Blanchard et al. 2017)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.model import Natural
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, weighted_mean
from fltest.strategies._definition import Mistake, Strategy
from fltest.strategies._distances import (
    COUNTERS_IN_DISTANCE,
    MAX_TIES,
    by_content,
    krum_scores,
    plain_shares,
    require_few_faults,
    require_in_range,
    squared_distances,
    tie_tolerances,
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

    def _shares(self, round: Round, names: Sequence[str]) -> np.ndarray:
        places = by_content(round)
        scores = krum_scores(squared_distances(round, names), places, self.num_byzantine)
        best = np.argsort(scores, kind="stable")[: self.selected(len(places))]
        return plain_shares([places[rank] for rank in best], len(places))

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return round.mean(self._shares(round, round.layout.floats)), None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        require_few_faults(round, self.num_byzantine)
        size = len(round.replies)
        scores = krum_scores(squared_distances(round, round.layout.floats), range(size), self.num_byzantine)
        count = self.selected(size)
        ranked = np.argsort(scores, kind="stable").tolist()
        last = scores[ranked[count - 1]]
        require_in_range(round, last)
        for tolerance, doubt in tie_tolerances(round):
            tied = [place for place in ranked if abs(scores[place] - last) <= 2 * tolerance * last]
            sure = [place for place in ranked[:count] if place not in tied]
            for rest in itertools.islice(itertools.combinations(tied, count - len(sure)), MAX_TIES):
                yield replace(weighted_mean(round, plain_shares([*sure, *rest], size)), doubt=doubt)

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        if len(round.layout.floats) < len(round.model):
            yield Mistake(
                "counters_in_distance", COUNTERS_IN_DISTANCE, round.mean(self._shares(round, list(round.model)))
            )
