"""A task with no data and no training: each client adds a given update to the model that it receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fltest._base.arrays import Weights, conform, layout_problem
from fltest._base.errors import FLTestError
from fltest._base.rounds import Layout, Reply
from fltest.config.choices import StrategyChoice
from fltest.tasks.task import Trained


class Update(NamedTuple):
    """What one client adds, in float64 and in the order of its reply's keys, and the weight that it claims."""

    client: int
    arrays: Weights
    weight: int


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A whole synthetic federation. Each round lists every client's update, in the order of their arrival."""

    strategy: StrategyChoice
    initial: Weights
    layout: Layout
    tied_to: Mapping[str, str]
    rounds: Sequence[Sequence[Update]]
    is_serialised: bool = True  # its messages are, as on the wire

    @property
    def num_clients(self) -> int:
        """They are numbered from 0."""
        return len(self.rounds[0])


def as_type(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values of a tensor's type. bfloat16 is held in float32, as it travels."""
    if dtype != "bfloat16":
        return np.asarray(values if "float" in dtype else np.rint(values), dtype)
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.asarray(np.ldexp(np.rint(fraction * 2**8), exponent - 8), np.float32)


class SyntheticTask:
    """The clients of one scenario."""

    def __init__(self, scenario: Scenario) -> None:
        self._rounds = scenario.rounds
        self.initial, self.layout, self.tied_to = scenario.initial, scenario.layout, scenario.tied_to

    def train(self, client: int, round: int, received: Weights, told: dict[str, Any], kept: Weights) -> Trained:
        """One client's part in one round. A round that does not exist is the audit's to report."""
        if problem := layout_problem(received, self.initial):
            raise FLTestError(f"the framework's model does not fit: {problem[1]}")
        update = next(one for one in self._rounds[(round - 1) % len(self._rounds)] if one.client == client)
        start = conform(received, self.initial)
        with np.errstate(all="ignore"):
            sent = {name: as_type(start[name] + step, self.layout.dtypes[name]) for name, step in update.arrays.items()}
        return Trained(Reply(client, sent, update.weight), told, kept)
