"""Comparing a round's result with one model that the definition allows.

It sorts out which elements can be compared at all, and measures how far off those are in units of their bounds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.rounds import Round
from fltest.strategies._bounds import SIGMAS, Expectation, deviation_range
from fltest.strategies._constants import Masks
from fltest.strategies._precision import coarsest, precision_of

NOISE_MEAN = "the residual's mean"
NOISE_DEVIATION = "the residual's deviation"
NOISE_DRIFT = "the residual along an update"
NOISE_GAPS = (NOISE_MEAN, NOISE_DEVIATION, NOISE_DRIFT)


@dataclass(frozen=True)
class Gap:
    """The element of a tensor that is farthest out, in units of its bound."""

    tensor: str
    ratio: float
    error: float
    bound: float


class Comparison:
    """Each element of the result is compared, or else it is constant, passed on, `broken` or `unjudged`.

    With `may_pass_on`, the result may be non-finite wherever a reply or the previous model is.
    """

    def __init__(self, round: Round, expected: Expectation, constants: Masks, *, may_pass_on: bool) -> None:
        self.round, self.expected = round, expected
        self.broken: Masks = {}
        self.unjudged: Masks = {}
        self._compared = {name: ~mask for name, mask in constants.items()}
        for name, found in round.result.items():
            is_finite = np.isfinite(found)
            has_number = np.isfinite(expected.value[name]) & np.isfinite(expected.bound[name])
            if (is_finite & has_number).all():
                continue
            self._compared[name] = is_finite & has_number & self._compared.get(name, True)
            rest = ~(is_finite & has_number) & ~(~is_finite & may_pass_on & non_finite_inputs(round, name))
            broken = rest & has_number & ~self._may_overflow(name)
            for masks, mask in ((self.broken, broken), (self.unjudged, rest & ~broken)):
                if mask.any():
                    masks[name] = mask

    def _may_overflow(self, name: str) -> np.ndarray:
        """A sum may be taken before it is divided. In float16 ordinary counts overflow so, which is a fault."""
        precision = precision_of(self.round, name)
        size = np.abs(self.expected.value[name]) + self.expected.bound[name].astype(np.float64) / precision.epsilon
        return size * (1 if precision.name == "float16" else max(1, self.round.weights.sum())) > precision.largest

    def flat(self, weights: Weights, names: Iterable[str]) -> np.ndarray:
        """Return the compared elements of these tensors, as one float64 vector."""
        parts = [
            np.asarray(weights[n])[self._compared[n]] if n in self._compared else np.ravel(weights[n]) for n in names
        ]
        return np.concatenate([np.empty(0), *parts], dtype=np.float64)

    @cached_property
    def is_empty(self) -> bool:
        """Whether non-finite values have left nothing to compare that any client changed."""
        round, floats = self.round, self.round.layout.floats
        if not self._compared:
            return False
        before = self.flat(round.model, floats)
        return all(np.array_equal(self.flat(reply.arrays, floats), before) for reply in round.replies)

    def gap(self, name: str, value: np.ndarray, bound: np.ndarray) -> Gap:
        """Return how far one tensor of the result is from this value."""
        found, wanted, bounds = (self.flat({name: array}, [name]) for array in (self.round.result[name], value, bound))
        errors = np.abs(found - wanted)
        if name not in self.round.layout.floats:
            # A counter's mean may be kept as it is or turned into either neighbouring integer.
            errors = np.where((found % 1 == 0) & (errors < 0.999), 0.0, errors)
        if not errors.size:
            return Gap(name, 0.0, 0.0, 0.0)
        worst = int(np.argmax(errors / bounds))
        return Gap(name, float(errors[worst] / bounds[worst]), float(errors[worst]), float(bounds[worst]))

    @cached_property
    def gaps(self) -> list[Gap]:
        """The gap of each tensor, worst first. Noisy tensors are judged together, by their residual's statistics."""
        expected = self.expected
        noisy = self.round.layout.floats if expected.noise else []
        measured = [
            self.gap(name, value, expected.bound[name]) for name, value in expected.value.items() if name not in noisy
        ]
        if noisy:
            measured += self.noise_gaps(expected.value, expected.noise)
        return sorted(measured, key=lambda gap: -math.inf if math.isnan(gap.ratio) else -gap.ratio)

    @property
    def failing(self) -> list[Gap]:
        """The gaps beyond their bounds."""
        return [gap for gap in self.gaps if not gap.ratio <= 1]

    @property
    def ratio(self) -> float:
        """The worst error divided by its bound. Above 1, the round fails."""
        return self.gaps[0].ratio if self.gaps else 0.0

    def residual(self, value: Weights) -> np.ndarray:
        """Return what is left of the result's floating-point tensors when this value is taken away."""
        floats = self.round.layout.floats
        return self.flat(self.round.result, floats) - self.flat(value, floats)

    @cached_property
    def rounding(self) -> float:
        """The root mean square of the bound."""
        bounds = self.flat(self.expected.bound, self.round.layout.floats)
        return math.sqrt(np.mean(bounds**2)) if bounds.size else 0.0

    def noise_gaps(self, value: Weights, sigma: float) -> list[Gap]:
        """Return how far the residual is from noise of this deviation that has nothing to do with the updates."""
        round, floats, rest = self.round, self.round.layout.floats, self.residual(value)
        if not rest.size:
            return []
        rounding = self.rounding + coarsest(round).epsilon * sigma
        deviation, (low, high) = math.sqrt(np.mean(rest**2)), deviation_range(rest.size)
        spread = sigma * (high - 1 if deviation > sigma else 1 - low)
        measured = [
            (NOISE_MEAN, abs(float(rest.mean())), SIGMAS * sigma / math.sqrt(rest.size) + rounding),
            (NOISE_DEVIATION, abs(deviation - sigma), spread + rounding),
        ]
        # A wrong mean far below the noise hardly changes the deviation, but stands out in an update's direction.
        before, bounds = self.flat(round.model, floats), self.flat(self.expected.bound, floats)
        drifts = []
        for reply in round.replies:
            update = self.flat(reply.arrays, floats) - before
            if 0 < (norm := float(np.linalg.norm(update))) < math.inf:
                drifts.append((NOISE_DRIFT, abs(rest @ update) / norm, SIGMAS * sigma + bounds @ np.abs(update) / norm))
        measured += sorted(drifts, key=lambda drift: drift[1] / drift[2])[-1:]
        return [Gap(name, float(error / limit), float(error), float(limit)) for name, error, limit in measured]


def non_finite_inputs(round: Round, name: str) -> np.ndarray:
    """Return where a reply or the previous model is not finite."""
    return ~np.isfinite(round.stack(name)).all(axis=0) | ~np.isfinite(round.model[name])
