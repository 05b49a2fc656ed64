"""What an attack or a client-side defense is told. Each is an object with either or both of:

examples(examples, turn) -> Examples          the data to train on
update(trained, received, turn) -> Weights    the model to send
"""

from dataclasses import dataclass

import numpy as np

from fltest._base.model import Model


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
