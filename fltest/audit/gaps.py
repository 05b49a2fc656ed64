"""How far a result is from what is expected, in units of the bound."""

import math
from dataclasses import dataclass

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest._base.rounds import Round
from fltest.strategies._bounds import EPSILON, SIGMAS, Expectation, deviation_range


@dataclass(frozen=True)
class Gap:
    """The element of a tensor that is farthest out, in units of its bound."""

    tensor: str
    ratio: float
    error: float
    bound: float


def tensor_gap(name: str, found: np.ndarray, value: np.ndarray, bound: np.ndarray, *, whole: bool) -> Gap:
    """The gap of one tensor. `whole` is for integer buffers."""
    errors = np.abs(np.ravel(found) - np.ravel(value))
    bounds = np.ravel(bound)
    if whole:
        # A counter's mean may be kept as it is or turned into either neighbouring integer.
        errors = np.where((np.ravel(found) % 1 == 0) & (errors < 0.999), 0.0, errors)
    if not errors.size:
        return Gap(name, 0.0, 0.0, 0.0)
    worst = int(np.argmax(errors / bounds))
    return Gap(name, float(errors[worst] / bounds[worst]), float(errors[worst]), float(bounds[worst]))


def gaps(round: Round, expected: Expectation) -> list[Gap]:
    """One for each tensor, worst first. Noisy tensors are judged together, by their residual's statistics."""
    found = round.result
    noisy = round.layout.floats if expected.noise else []
    measured = [
        tensor_gap(name, found[name], value, expected.bound[name], whole=name not in round.layout.floats)
        for name, value in expected.value.items()
        if name not in noisy
    ]
    if noisy:
        measured += noise_gaps(found, expected, noisy)
    return sorted(measured, key=lambda gap: -gap.ratio)


NOISE_MEAN = "the residual's mean"
NOISE_DEVIATION = "the residual's deviation"


def residual(found: Weights, expected: Expectation, names: list[str]) -> np.ndarray:
    """What is left of the result without the expected value, as one vector."""
    return flatten(found, names) - flatten(expected.value, names)


def noise_gaps(found: Weights, expected: Expectation, names: list[str]) -> list[Gap]:
    """How far the residual's mean and deviation are from the defined noise's."""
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
