"""Server-side clipping with Gaussian noise (McMahan et al. 2018; Andrew et al. 2021)."""

import math
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from fltest._base.arrays import Weights, update_norm
from fltest._base.model import NonNegative, Positive, Share
from fltest.strategies.base import Round, Strategy


def update_norms(round: Round) -> np.ndarray:
    return np.array([update_norm(reply, round.model, round.floats) for reply in round.replies])


def clipped_shares(round: Round, norms: np.ndarray, clip_norm: float) -> np.ndarray:
    return round.shares * clip_norm / np.maximum(norms, clip_norm)


def clipped_mean(round: Round, norms: np.ndarray, clip_norm: float) -> Weights:
    """Floating-point tensors are clipped; integer buffers are averaged as they are."""
    shares = clipped_shares(round, norms, clip_norm)
    model = {}
    for name, before in round.model.items():
        if name in round.floats:
            model[name] = round.combine(name, shares) + (1 - shares.sum()) * before.astype(np.float64)
        else:
            model[name] = round.combine(name, round.shares)
    return model


class FixedClipping(Strategy):
    """Each update clipped to L2 norm C, then FedAvg, then noise of deviation z·C/n."""

    clip_norm: Positive = 1.0
    noise_multiplier: NonNegative = 0.0

    def noise_deviation(self, clip_norm: float, num_clients: int) -> float:
        return self.noise_multiplier * clip_norm / num_clients

    def _release(self, round: Round, norms: np.ndarray, clip_norm: float, rng: Any) -> Weights:
        model = clipped_mean(round, norms, clip_norm)
        if deviation := self.noise_deviation(clip_norm, len(norms)):
            for name in round.floats:
                model[name] = model[name] + rng.normal(0, deviation, model[name].shape)
        return model

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return self._release(round, update_norms(round), self.clip_norm, rng), None


class AdaptiveClipping(FixedClipping):
    """As fixed_clipping; then C ← C·exp(−η(b − γ)), b being the share of updates not clipped."""

    has_state = True

    eta: Positive = 0.2
    target_quantile: Share = 0.5
    count_stddev: NonNegative = 0.0

    @model_validator(mode="after")
    def _count_noise_fits(self) -> Self:
        if self.noise_multiplier and self.noise_multiplier >= 2 * self.count_stddev:
            raise ValueError("set count_stddev above half of noise_multiplier: the count is noised too")
        if self.count_stddev and not self.noise_multiplier:
            raise ValueError("count_stddev needs a noise_multiplier above 0")
        return self

    def noise_deviation(self, clip_norm: float, num_clients: int) -> float:
        if not self.noise_multiplier:
            return 0.0
        # Part of the privacy budget goes to the noisy count (Andrew et al., theorem 1).
        return (self.noise_multiplier**-2 - (2 * self.count_stddev) ** -2) ** -0.5 * clip_norm / num_clients

    def next_clip_norm(self, clip_norm: float, not_clipped: float, num_clients: int) -> float:
        return clip_norm * math.exp(-self.eta * (not_clipped / num_clients - self.target_quantile))

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        clip_norm = state or self.clip_norm
        norms = update_norms(round)
        model = self._release(round, norms, clip_norm, rng)
        not_clipped = np.sum(norms <= clip_norm) + rng.normal(0, self.count_stddev)
        return model, self.next_clip_norm(clip_norm, not_clipped, len(norms))
