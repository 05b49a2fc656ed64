"""Clipping to a norm that follows a quantile of the updates (Andrew et al. 2021)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from fltest._base.arrays import Weights, flatten
from fltest._base.model import NonNegative, Positive, Share
from fltest._base.rounds import Round
from fltest.strategies._bounds import SIGMAS, Expectation, deviation_range, norm_tolerance
from fltest.strategies.fixed_clipping import FixedClipping, clipped_shares, update_norms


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

    def _next_norm(self, clip_norm: float, not_clipped: float, num_clients: int) -> float:
        return clip_norm * math.exp(-self.eta * (not_clipped / num_clients - self.target_quantile))

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        clip_norm = state or self.clip_norm
        norms = update_norms(round, round.layout.floats)
        model = self._release(round, norms, clip_norm, rng)
        not_clipped = np.sum(norms <= clip_norm) + rng.normal(0, self.count_stddev)
        return model, self._next_norm(clip_norm, not_clipped, len(norms))

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        """The norm is followed as a range, since its count may be noisy."""
        low, high, previous = state or [self.clip_norm] * 3
        norms, tolerance = update_norms(round, round.layout.floats), norm_tolerance(round)
        clip_norm = low if low == high else self._likeliest_norm(round, norms, low, high)
        expected = self._expectation(round, norms, clip_norm, previous)
        if expected.noise:  # the noise's deviation measures the norm that was used
            least, most = deviation_range(sum(round.model[name].size for name in round.layout.floats))
            low, high = max(low, clip_norm / most), min(high, clip_norm / least)
        blur = SIGMAS * self.count_stddev
        low, high = (
            self._next_norm(low, np.sum(norms <= high * (1 + tolerance)) + blur, len(norms)),
            self._next_norm(high, np.sum(norms <= low * (1 - tolerance)) - blur, len(norms)),
        )
        yield replace(expected, state=(low, high, clip_norm))

    def _likeliest_norm(self, round: Round, norms: np.ndarray, low: float, high: float) -> float:
        floats = round.layout.floats
        before = flatten(round.model, floats)
        updates = np.stack([flatten(reply.arrays, floats) - before for reply in round.replies])
        step = flatten(round.result, floats) - before
        gram, along, whole = updates @ updates.T, updates @ step, step @ step

        def cost(clip_norm: float) -> float:
            shares = clipped_shares(round, norms, clip_norm)
            squares = whole - 2 * shares @ along + shares @ gram @ shares
            sigma = self.noise_deviation(clip_norm, len(norms))
            return float(squares / (2 * sigma**2) + step.size * np.log(sigma) if sigma else squares)

        for _ in range(6):
            grid = np.geomspace(low, high, 65)
            best = int(np.argmin([cost(clip_norm) for clip_norm in grid]))
            low, high = grid[max(best - 1, 0)], grid[min(best + 1, 64)]
        return float(grid[best])
