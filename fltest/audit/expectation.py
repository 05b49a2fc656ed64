"""What a correct float32 implementation may return, and how far a result is from that."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest.strategies.base import Round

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


@dataclass(frozen=True)
class Gap:
    """The element of a tensor that is farthest out, in units of its bound."""

    tensor: str
    ratio: float
    error: float
    bound: float


def sum_bound(num_clients: int, magnitude: np.ndarray) -> np.ndarray:
    """n − 1 additions, and a few roundings for the weights, the division and a detour through updates."""
    return (num_clients + 3) * EPSILON * magnitude + TINY


def mean_bound(round: Round, shares: np.ndarray) -> Weights:
    bounds = {}
    for name, before in round.model.items():
        magnitude = np.abs(before.astype(np.float32, copy=False))
        for share, reply in zip(shares, round.replies, strict=True):
            if share:
                magnitude = magnitude + float(share) * np.abs(reply[name].astype(np.float32, copy=False))
        bounds[name] = sum_bound(len(shares), magnitude)
    return bounds


def norm_tolerance(round: Round) -> float:
    """The relative error of a float32 sum of squares over the model; its roundings add like a random walk."""
    return (math.sqrt(sum(round.model[name].size for name in round.floats)) + len(round.replies)) * EPSILON


def tensor_gap(name: str, found: np.ndarray, value: np.ndarray, bound: np.ndarray, *, whole: bool) -> Gap:
    errors = np.abs(np.ravel(found) - np.ravel(value))
    bounds = np.ravel(bound)
    if whole:
        # A counter's mean may be kept as it is or turned into either neighbouring integer.
        errors = np.where((np.ravel(found) % 1 == 0) & (errors < 0.999), 0.0, errors)
    if not errors.size:
        return Gap(name, 0.0, 0.0, 0.0)
    worst = int(np.argmax(errors / bounds))
    return Gap(name, float(errors[worst] / bounds[worst]), float(errors[worst]), float(bounds[worst]))


def gaps(found: Weights, expected: Expectation, round: Round) -> list[Gap]:
    """One for each tensor, worst first. Noisy tensors are judged together, by their residual's statistics."""
    noisy = round.floats if expected.noise else []
    measured = [
        tensor_gap(name, found[name], value, expected.bound[name], whole=name not in round.floats)
        for name, value in expected.value.items()
        if name not in noisy
    ]
    if noisy:
        measured += noise_gaps(found, expected, noisy)
    return sorted(measured, key=lambda gap: -gap.ratio)


NOISE_MEAN = "the residual's mean"
NOISE_DEVIATION = "the residual's deviation"


def residual(found: Weights, expected: Expectation, names: list[str]) -> np.ndarray:
    return flatten(found, names) - flatten(expected.value, names)


def deviation_range(size: int) -> tuple[float, float]:
    """Where the root mean square of `size` standard normals lies (Wilson and Hilferty 1931)."""
    centre, spread = 1 - 2 / (9 * size), SIGMAS * math.sqrt(2 / (9 * size))
    return max(centre - spread, 1e-3) ** 1.5, (centre + spread) ** 1.5


def noise_gaps(found: Weights, expected: Expectation, names: list[str]) -> list[Gap]:
    rest, sigma = residual(found, expected, names), expected.noise
    rounding = math.sqrt(np.mean(flatten(expected.bound, names) ** 2)) + EPSILON * sigma
    mean, deviation = abs(float(rest.mean())), math.sqrt(np.mean(rest**2))
    mean_limit = SIGMAS * sigma / math.sqrt(rest.size) + rounding
    low, high = deviation_range(rest.size)
    limit = sigma * (high - 1 if deviation > sigma else 1 - low) + rounding
    return [
        Gap(NOISE_MEAN, mean / mean_limit, mean, mean_limit),
        Gap(NOISE_DEVIATION, abs(deviation - sigma) / limit, abs(deviation - sigma), limit),
    ]
