"""Attacks that stay within the honest clients' spread (Baruch et al. 2019, algorithms 3 and 4)."""

from statistics import NormalDist
from typing import Annotated

import numpy as np
from pydantic import Field

from fltest._base.arrays import Examples, Weights, map_floats
from fltest._base.hooks import Params, Turn
from fltest._base.model import Count, NonNegative
from fltest.attacks.poisoning import Trigger


def largest_z(num_clients: int, num_attackers: int) -> float:
    """How many deviations off the attackers can be, with enough honest clients beyond them to make a majority."""
    honest, supporters = num_clients - num_attackers, max(1, num_clients // 2 + 1 - num_attackers)
    return NormalDist().inv_cdf((honest - supporters) / honest) if honest > supporters else 0.0


class Colluding(Params):
    """Its attackers know μ and σ of the honest clients' models, by coordinate."""

    z: NonNegative | None = None

    def limits(self, turn: Turn) -> tuple[Weights, Weights] | None:
        """μ − zσ and μ + zσ; None in a round with no honest client."""
        assert turn._honest is not None
        (mean, deviation, honest), everyone = turn._honest(), len(turn._peers())
        z = largest_z(everyone, everyone - honest) if self.z is None else self.z
        low, high = ({name: mean[name] + sign * z * deviation[name] for name in mean} for sign in (-1, 1))
        return (low, high) if honest else None


class LittleIsEnough(Colluding):
    """Every attacker sends μ − zσ."""

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        limits = self.limits(turn)
        return map_floats(trained, lambda name, array: limits[0][name]) if limits else trained


class CroppedBackdoor(Colluding, Trigger):
    """An attacker also trains on patched copies of its examples, and cuts its model to μ ± zσ."""

    patch_size: Annotated[Count, Field(le=32)] = 5

    def examples(self, examples: Examples, turn: Turn) -> Examples:
        labels = np.full_like(examples.y, self.target_label)
        return Examples(np.concatenate([examples.x, self.patched(examples.x)]), np.concatenate([examples.y, labels]))

    def claimed(self, count: int) -> int:
        """The copies are not counted, which would give it away."""
        return count // 2

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        if not (limits := self.limits(turn)):
            return trained
        return map_floats(trained, lambda name, array: np.clip(array, *np.sort([end[name] for end in limits], axis=0)))
