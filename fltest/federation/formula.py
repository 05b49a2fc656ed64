"""Our formula as an aggregator: the reference's, and what a framework without the algorithm is supplied."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, conform, copied, layout_problem
from fltest._base.rounds import Layout, Reply, Round
from fltest._base.seeds import derive_rng
from fltest.strategies import Strategy
from fltest.strategies._constants import set_aside_constants


class FormulaAggregator:
    """Carries the global model and the strategy's state from round to round."""

    def __init__(
        self, strategy: Strategy, initial: Weights, layout: Layout, seed: int, *, population: int, drawn: int
    ) -> None:
        self._strategy, self._layout, self._seed = strategy, layout, seed
        self._population, self._drawn = population, drawn
        self._template = self.model = initial
        self._state: Any = None
        self._rounds = 0

    def aggregate(self, replies: Sequence[Reply]) -> Weights:
        """The next global model, in the model's own types. Malformed replies are left out."""
        self._rounds += 1
        replies = [reply for reply in replies if not layout_problem(reply.arrays, self._template)]
        if self._strategy.must_skip(len(replies), self._drawn):
            return copied(self.model)
        round = Round(
            number=self._rounds,
            model=self.model,
            layout=self._layout,
            replies=replies,
            population=self._population,
        )
        rng = derive_rng(self._seed, "server noise", self._rounds)
        round, constants = set_aside_constants(self._strategy.counted(round))
        with np.errstate(all="ignore"):
            model, self._state = self._strategy.aggregate(round, self._state, rng)
        model |= {name: np.where(mask, self.model[name], model[name]) for name, mask in constants.items()}
        self.model = conform(model, self._template)
        return copied(self.model)
