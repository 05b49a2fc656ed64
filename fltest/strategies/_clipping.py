"""What rules share that clip each update and add Gaussian noise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, digest, is_finite, update_norm
from fltest._base.causes import LOST_PRIVACY, Cause
from fltest._base.model import Positive
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, UndefinedError, mean_bound, mean_move, norm_tolerance, weighted_mean
from fltest.strategies._causes import (
    NOT_CLIPPED,
    SCALAR_NOT_CLIPPED,
)
from fltest.strategies._definition import Mistake, Strategy
from fltest.strategies._precision import coarsest
from fltest.strategies._steps import CLIP, MEAN, NEW_MODEL, UPDATE, Step

CLIPPING_DISABLED = Cause(
    "clipping_disabled",
    "One value that is not finite made the norm NaN, and the rest of that update passed unclipped.",
    LOST_PRIVACY,
    "Refuse an update whose norm is not finite.",
)
COUNTERS_IN_NORM = Cause(
    "counters_in_norm",
    "Integer buffers, such as BatchNorm's counters, count in an update's norm.",
    "Real updates are scaled almost to nothing.",
    "Take the norm over the floating-point tensors only.",
)


def update_norms(round: Round, names: Sequence[str]) -> np.ndarray:
    """The L2 norm of each reply's update, over the tensors named."""
    return np.array([update_norm(reply.arrays, round.model, names) for reply in round.replies])


def clipped_shares(round: Round, norms: np.ndarray, clip_norm: float) -> np.ndarray:
    """Each reply's share, scaled down as its update is. An update that is not finite is scaled to nothing."""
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


def _of_finite_part(round: Round) -> np.ndarray:
    return np.array(
        [
            update_norm(
                {name: np.where(np.isfinite(array), array, round.model[name]) for name, array in reply.arrays.items()},
                round.model,
                round.layout.floats,
            )
            for reply in round.replies
        ]
    )


def _distinct(round: Round) -> list[str]:
    """The floating-point tensors, without the further names of a tied one."""
    models = [round.model, *(reply.arrays for reply in round.replies)]
    return list({tuple(digest({"": one[name]}) for one in models): name for name in round.layout.floats}.values())


def readings(round: Round) -> Iterator[tuple[Round, np.ndarray, str | None]]:
    """The round, its norms and any doubt: as defined, and then in each other safe way.

    A tied tensor may count once, and a norm may overflow.
    """
    if not is_finite(round.model):
        raise UndefinedError("the global model is not finite, so no update has a norm")
    norms = update_norms(round, round.layout.floats)
    yield round, norms, None
    if len(distinct := _distinct(round)) < len(round.layout.floats):
        yield round, update_norms(round, distinct), None
    overflows = ~(norms < coarsest(round).largest ** 0.5)
    if overflows.any():
        dropped = np.where(overflows, np.inf, norms)
        is_lost = np.isfinite(norms[overflows]).any()
        doubt = "a huge update was dropped and not clipped, as when its norm overflows" if is_lost else None
        yield round, _of_finite_part(round), None
        yield round, dropped, doubt
        if round.weights[~overflows].any():
            pairs = zip(round.replies, overflows, strict=True)
            yield (
                replace(round, replies=[replace(reply, weight=0) if out else reply for reply, out in pairs]),
                dropped,
                doubt,
            )


class Clipping(Strategy):
    """Each update clipped to L2 norm C, then FedAvg, then noise."""

    clips = True
    when_idle = "no update reached the clipping norm, so nothing was clipped"

    clip_norm: Positive = 1.0

    def noise_deviation(self, clip_norm: float, round: Round) -> float:
        """Of the noise on each element of the new model."""
        raise NotImplementedError

    def _release(self, round: Round, norms: np.ndarray, clip_norm: float, rng: Any) -> Weights:
        model = clipped_mean(round, norms, clip_norm)
        if deviation := self.noise_deviation(clip_norm, round):
            for name in round.layout.floats:
                model[name] = model[name] + rng.normal(0, deviation, model[name].shape)
        return model

    def steps(self) -> list[Step]:
        return [UPDATE, CLIP, MEAN, NEW_MODEL]

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return self._release(round, update_norms(round, round.layout.floats), self.clip_norm, rng), None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        for reading, norms, doubt in readings(round):
            yield replace(self._expectation(reading, norms, self.clip_norm, self.clip_norm), doubt=doubt)

    def _expectation(self, round: Round, norms: np.ndarray, clip_norm: float, previous: float) -> Expectation:
        shares, tolerance = clipped_shares(round, norms, clip_norm), norm_tolerance(round)
        bound = mean_bound(round, shares)
        for name in round.layout.floats:
            bound[name] = bound[name] + tolerance * mean_move(round, name, shares)
        return Expectation(
            value=clipped_mean(round, norms, clip_norm),
            bound=bound,
            shares=shares,
            noise=self.noise_deviation(clip_norm, round),
            facts={"clip_norm": clip_norm, "previous_clip_norm": previous, "norms": norms},
        )

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        clip_norm, norms = expected.facts["clip_norm"], update_norms(round, round.layout.floats)
        if not np.isfinite(norms).all():
            other = self._expectation(round, np.where(np.isfinite(norms), norms, 0), clip_norm, clip_norm)
            message = "a non-finite value switched clipping off for its update, whose other values came through whole"
            yield Mistake(CLIPPING_DISABLED, message, other.value, other.bound)
        if expected.noise:  # without it, the fitted weights show this
            yield Mistake(NOT_CLIPPED, "no update was clipped before the noise was added", round.mean(round.shares))
        if scalars := [name for name in round.layout.floats if not round.model[name].ndim]:
            whole = weighted_mean(round, round.shares)
            message = f"a 0-d tensor was counted in the norm, and not scaled with the rest: {scalars[0]}"
            yield Mistake(
                SCALAR_NOT_CLIPPED,
                message,
                expected.value | {name: whole.value[name] for name in scalars},
                expected.bound | {name: whole.bound[name] for name in scalars},
            )
        if len(round.layout.floats) < len(round.model):
            value = self._with_counters(round, clip_norm)
            message = "integer buffers, such as BatchNorm's batch counter, were counted in the update's norm"
            yield Mistake(COUNTERS_IN_NORM, message, value)

    def _with_counters(self, round: Round, clip_norm: float) -> Weights:
        as_floats = replace(round, layout=replace(round.layout, dtypes=dict.fromkeys(round.model, "float32")))
        return clipped_mean(as_floats, update_norms(round, list(round.model)), clip_norm)
