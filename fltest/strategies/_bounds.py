"""What a correct implementation may return, in the model's own types."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.rounds import Round
from fltest.strategies._precision import FLOAT32, Precision, coarsest, precision_of

SIGMAS = 6  # a correct noisy round fails about once in 10⁸ for each client


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """`value` ± `bound`, element by element; with `noise`, plus Gaussian noise of that deviation.

    Where the value or the bound is not finite, the definition gives no number.
    """

    value: Weights
    bound: Weights
    shares: np.ndarray | None = None  # each reply's weight, where the rule is a weighted sum
    filtered: Round | None = None  # with the replies that are summed, where a filter changes them first
    noise: float = 0.0
    doubt: str | None = None  # why matching this result would earn no PASS
    state: Any = None  # for the next round
    facts: dict[str, Any] = field(default_factory=dict)  # for the diagnosis


class UndefinedError(Exception):
    """The definition says nothing of this round. The message says why."""


class NoFormulaError(UndefinedError):
    """The federation is of a kind that no definition describes."""

    def __str__(self) -> str:
        return "the replies are not floating-point models of one shape, so no formula applies"


def sum_bound(num_clients: int, magnitude: np.ndarray, precision: Precision) -> np.ndarray:
    """Return twice the worst error of a weighted sum, to first order.

    One operation is off by at most ε/2 of its result. In any order of summation a term passes through at most n − 1
    additions, and through four more roundings: its weight, the product, a division, and the subtraction of the model
    if updates are summed. No partial sum exceeds `magnitude`, so the error is at most (n + 3)·ε/2 times that.
    """
    return (num_clients + 3) * precision.epsilon * magnitude + precision.tiny * (1 + num_clients // 4)


def size_of(before: np.ndarray, kind: type = np.float64) -> np.ndarray:
    """The magnitude that the previous model adds to a sum. Where it is not finite, it cannot have been used."""
    return np.nan_to_num(np.abs(before.astype(kind, copy=False)), nan=0, posinf=0)


def mean_bound(round: Round, shares: np.ndarray) -> Weights:
    """How far a weighted mean may be off, for each tensor."""
    bounds = {}
    for name, before in round.model.items():
        precision = precision_of(round, name)
        kind = np.float64 if precision.epsilon < FLOAT32.epsilon else np.float32
        magnitude = size_of(before, kind)
        for share, reply in zip(shares, round.replies, strict=True):
            if share:
                magnitude = magnitude + float(share) * np.abs(reply.arrays[name].astype(kind, copy=False))
        bounds[name] = sum_bound(len(shares), magnitude, precision)
    return bounds


def weighted_mean(round: Round, shares: np.ndarray) -> Expectation:
    """The expectation of a rule that is a weighted sum of the replies."""
    return Expectation(value=round.mean(shares), bound=mean_bound(round, shares), shares=shares)


def norm_tolerance(round: Round, precision: Precision | None = None) -> float:
    """The relative error of a sum of squares over the model. Its roundings add like a random walk.

    Libraries add 16-bit numbers up in float32, so only the terms have the coarser rounding.
    """
    epsilon = (precision or coarsest(round)).epsilon
    size = sum(round.model[name].size for name in round.layout.floats)
    return math.sqrt(size) * min(epsilon, FLOAT32.epsilon) + len(round.replies) * epsilon


def deviation_range(size: int) -> tuple[float, float]:
    """Where the root mean square of `size` standard normals lies (Wilson and Hilferty 1931)."""
    centre, spread = 1 - 2 / (9 * size), SIGMAS * math.sqrt(2 / (9 * size))
    return max(centre - spread, 1e-3) ** 1.5, (centre + spread) ** 1.5


def weighted_step(round: Round, shares: np.ndarray, buffer_shares: np.ndarray) -> Expectation:
    """x + Σ sᵢ·(yᵢ − x) for the parameters, whose shares need not sum to 1, and a weighted mean for all else."""
    value, bound, own = round.mean(buffer_shares), mean_bound(round, buffer_shares), mean_bound(round, shares)
    for name in round.layout.trainable:
        value[name] = round.combine(name, shares) + (1 - shares.sum()) * round.model[name].astype(np.float64)
        bound[name] = 2 * own[name]  # the shares have roundings of their own
    return Expectation(value=value, bound=bound, shares=shares)


def mean_move(round: Round, name: str, shares: np.ndarray) -> np.ndarray:
    """Σ sᵢ·|yᵢ − x| of one tensor, which a relative error of the shares multiplies."""
    return np.tensordot(shares[shares > 0], np.abs(round.stack(name)[shares > 0] - round.model[name]), axes=1)
