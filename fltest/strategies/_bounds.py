"""What a correct float32 implementation may return."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.rounds import Round

EPSILON = float(np.finfo(np.float32).eps)  # twice the error of one rounding
TINY = float(np.finfo(np.float32).tiny)
SIGMAS = 6  # a correct noisy round fails about once in 10⁸


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """`value` ± `bound`, element by element; with `noise`, plus Gaussian noise of that deviation."""

    value: Weights
    bound: Weights
    shares: np.ndarray | None = None  # each client's weight, where the rule is a weighted sum
    noise: float = 0.0
    state: Any = None  # for the next round
    facts: dict[str, Any] = field(default_factory=dict)  # for the diagnosis


def sum_bound(num_clients: int, magnitude: np.ndarray) -> np.ndarray:
    """n − 1 additions, and a few roundings for the weights, the division and a detour through updates."""
    return (num_clients + 3) * EPSILON * magnitude + TINY


def mean_bound(round: Round, shares: np.ndarray) -> Weights:
    """How far a weighted mean may be off, for each tensor."""
    bounds = {}
    for name, before in round.model.items():
        magnitude = np.abs(before.astype(np.float32, copy=False))
        for share, reply in zip(shares, round.replies, strict=True):
            if share:
                magnitude = magnitude + float(share) * np.abs(reply.arrays[name].astype(np.float32, copy=False))
        bounds[name] = sum_bound(len(shares), magnitude)
    return bounds


def weighted_mean(round: Round, shares: np.ndarray) -> Expectation:
    """The expectation of a rule that is a weighted sum of the replies."""
    return Expectation(value=round.mean(shares), bound=mean_bound(round, shares), shares=shares)


def norm_tolerance(round: Round) -> float:
    """The relative error of a float32 sum of squares over the model; its roundings add like a random walk."""
    return (math.sqrt(sum(round.model[name].size for name in round.layout.floats)) + len(round.replies)) * EPSILON


def deviation_range(size: int) -> tuple[float, float]:
    """Where the root mean square of `size` standard normals lies (Wilson and Hilferty 1931)."""
    centre, spread = 1 - 2 / (9 * size), SIGMAS * math.sqrt(2 / (9 * size))
    return max(centre - spread, 1e-3) ** 1.5, (centre + spread) ** 1.5
