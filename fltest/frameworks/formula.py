"""Our formula as an aggregator: the reference's, and what a framework without the algorithm is supplied."""

from typing import Any

import numpy as np

from fltest._base.arrays import Weights, conform, copied, float_names
from fltest._base.seeds import derive_rng
from fltest.frameworks.federation import Federation
from fltest.strategies.base import Round


class FormulaAggregator:
    def __init__(self, federation: Federation) -> None:
        self._spec = federation.spec
        self._strategy = federation.spec.strategy.formula()
        self._template = self._model = federation.initial_weights()
        self._trainable = federation._learner.trainable
        self._state: Any = None
        self._rounds = 0

    def aggregate(self, replies: list[tuple[Weights, int]]) -> Weights:
        self._rounds += 1
        round = Round(
            model=self._model,
            replies=[weights for weights, _ in replies],
            counts=[count for _, count in replies],
            floats=float_names(self._template),
            trainable=self._trainable,
        )
        rng = derive_rng(self._spec.seed, "server noise", self._rounds)
        with np.errstate(all="ignore"):
            model, self._state = self._strategy.aggregate(round, self._state, rng)
        self._model = conform(model, self._template)
        return copied(self._model)
