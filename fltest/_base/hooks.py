"""What an attack or a client-side defense is told. Each is an object with either or both of:

examples(examples, turn) -> Examples          the data to train on
update(trained, received, turn) -> Weights    the model to send
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.model import Model


class Spread(NamedTuple):
    """By coordinate, of the models that a round's `size` honest clients train."""

    mean: Weights
    deviation: Weights
    size: int


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One client's part in one round. `rng` is derived from the seed, the client and the round."""

    client: int
    round: int
    num_clients: int
    num_attackers: int
    num_classes: int
    rng: "np.random.Generator"
    _clients_per_round: int | None = None
    _weight: int = 1  # that the client will claim; known once it has trained
    _peers: Callable[[], Sequence[int]] = tuple  # the clients whose replies will count
    _honest: Callable[[], Spread] | None = None
    _metrics: dict[str, float] = field(default_factory=dict)  # for a hook to add to
    _seed: int = 0  # the run's


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """The facts of a run that a parameter can clash with."""

    num_clients: int
    clients_per_round: int
    num_rounds: int
    num_classes: int
    has_images: bool


class Params(Model):
    """The parameters of a strategy, an attack or a defense."""

    def clash(self, facts: RunFacts) -> str | None:
        """Why these parameters cannot run with these facts, if they cannot."""
        return None
