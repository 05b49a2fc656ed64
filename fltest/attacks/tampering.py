"""Attacks on the model that a client sends: u is what it trained, g what it received."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fltest._base.arrays import Weights, add_noise, float_names, scale_update
from fltest._base.hooks import Params, RunFacts, Turn
from fltest._base.model import Count, Natural, NonNegative


class Gaussian(Params):
    """u + noise."""

    sigma: NonNegative = 0.1
    seed: Natural = 0

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        return add_noise(trained, self.sigma, turn.rng)


class SignFlip(Params):
    """g − scale·(u − g)."""

    scale: NonNegative = 1.0

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        return scale_update(trained, received, -self.scale)


class ModelReplacement(Params):
    """g + scale·(u − g), in `target_round` or in every round; scale defaults to clients ÷ attackers."""

    scale: NonNegative | None = None
    target_round: Count | None = None

    def clash(self, facts: RunFacts) -> str | None:
        return "target_round exceeds num_rounds" if (self.target_round or 0) > facts.num_rounds else None

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        if self.target_round not in (None, turn.round):
            return trained
        # Of a sampled round's attackers, as many as are drawn on average, and at least this one.
        undiluted = min(turn.num_clients / turn.num_attackers, turn._clients_per_round or turn.num_clients)
        scale = undiluted if self.scale is None else self.scale
        return scale_update(trained, received, scale)


class NotANumber(Params):
    """u with NaN in place of `count` values of its largest tensor."""

    count: Count = 1

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        name = max(float_names(trained), key=lambda name: trained[name].size)
        spoilt = trained[name].copy()
        spoilt.flat[turn.rng.permutation(spoilt.size)[: self.count]] = np.nan
        return trained | {name: spoilt}


class InflatedCount(Params):
    """u, with `factor` times as many examples as it has."""

    factor: Annotated[float, Field(gt=0, le=1e12)] = 100.0

    def claimed(self, count: int) -> int:
        """The count that it sends."""
        return max(1, round(count * self.factor))
