"""What a federation needs of any task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from fltest._base.arrays import Weights
from fltest._base.rounds import Layout, Reply, Told


class Trained(NamedTuple):
    """A client's reply, the settings that it really used, and what it keeps for its next round."""

    reply: Reply
    told: Told
    kept: Weights


class Task(Protocol):
    """A model, and what a client makes of it. `tied_to` gives, for each tensor, the first name that it goes by."""

    initial: Weights
    layout: Layout
    tied_to: Mapping[str, str]

    def train(self, client: int, round: int, received: Weights, told: dict[str, Any], kept: Weights) -> Trained:
        """One client's part in one round."""
