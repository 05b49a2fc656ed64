"""Server-side clipping with Gaussian noise (McMahan et al. 2018)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, update_norm
from fltest._base.model import NonNegative, Positive
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, mean_bound, norm_tolerance
from fltest.strategies._definition import Mistake, Strategy


def update_norms(round: Round, names: Sequence[str]) -> np.ndarray:
    """The L2 norm of each reply's update, over the tensors named."""
    return np.array([update_norm(reply.arrays, round.model, names) for reply in round.replies])


def clipped_shares(round: Round, norms: np.ndarray, clip_norm: float) -> np.ndarray:
    """Each reply's share, scaled down as its update is."""
    return round.shares * clip_norm / np.maximum(norms, clip_norm)


def clipped_mean(round: Round, norms: np.ndarray, clip_norm: float) -> Weights:
    """Floating-point tensors are clipped; integer buffers are averaged as they are."""
    shares = clipped_shares(round, norms, clip_norm)
    model = {}
    for name, before in round.model.items():
        if name in round.layout.floats:
            model[name] = round.combine(name, shares) + (1 - shares.sum()) * before.astype(np.float64)
        else:
            model[name] = round.combine(name, round.shares)
    return model


class FixedClipping(Strategy):
    """Each update clipped to L2 norm C, then FedAvg, then noise of deviation z·C/n."""

    clips = True

    clip_norm: Positive = 1.0
    noise_multiplier: NonNegative = 0.0

    def noise_deviation(self, clip_norm: float, num_clients: int) -> float:
        """Of the noise on each element of the model."""
        return self.noise_multiplier * clip_norm / num_clients

    def _release(self, round: Round, norms: np.ndarray, clip_norm: float, rng: Any) -> Weights:
        model = clipped_mean(round, norms, clip_norm)
        if deviation := self.noise_deviation(clip_norm, len(norms)):
            for name in round.layout.floats:
                model[name] = model[name] + rng.normal(0, deviation, model[name].shape)
        return model

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return self._release(round, update_norms(round, round.layout.floats), self.clip_norm, rng), None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        yield self._expectation(round, update_norms(round, round.layout.floats), self.clip_norm, self.clip_norm)

    def _expectation(self, round: Round, norms: np.ndarray, clip_norm: float, previous: float) -> Expectation:
        shares, tolerance = clipped_shares(round, norms, clip_norm), norm_tolerance(round)
        bound = mean_bound(round, shares)
        for name in round.layout.floats:
            moved = np.tensordot(shares, np.abs(round.stack(name) - round.model[name]), axes=1)
            bound[name] = bound[name] + tolerance * moved
        return Expectation(
            value=clipped_mean(round, norms, clip_norm),
            bound=bound,
            shares=shares,
            noise=self.noise_deviation(clip_norm, len(norms)),
            facts={"clip_norm": clip_norm, "previous_clip_norm": previous, "norms": norms},
        )

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        if len(round.layout.floats) < len(round.model):
            value = clipped_mean(round, update_norms(round, list(round.model)), expected.facts["clip_norm"])
            message = "integer buffers, such as BatchNorm's batch counter, were counted in the update's norm"
            yield Mistake("counters_in_norm", message, value)
