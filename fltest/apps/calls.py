"""What a client of an app was asked and what it answered, and how to ask it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.rounds import ClientId

PROBED_ROUNDS = 2  # calls of later rounds are not kept
Numbers = dict[str, float]


@dataclass
class Examples:
    """Those that went through a model."""

    count: int = 0
    batches: int = 0
    rows: set[int] = field(default_factory=set)  # a hash of each


@dataclass(frozen=True)
class ModelTensor:
    """A tensor of a torch module that ran, after the call."""

    module: int  # its place among those that ran
    name: str
    value: np.ndarray
    is_parameter: bool
    has_changed: bool
    began_untrained: bool  # all zeros or all ones, as BatchNorm's statistics do


@dataclass
class Observation:
    """What could be seen inside a client during one call."""

    trained: Examples = field(default_factory=Examples)  # a gradient came back through them
    evaluated: Examples = field(default_factory=Examples)
    training_sets: set[int] = field(default_factory=set)  # the sizes of the DataLoaders' datasets and samplers
    other_sets: set[int] = field(default_factory=set)
    loader_batches: set[int] = field(default_factory=set)
    is_whole_public_dataset: bool = False
    tensors: list[ModelTensor] = field(default_factory=list)
    # Where no torch module ran: the lengths of the data arrays in the app's own functions, and the longest one's rows.
    lengths: set[int] = field(default_factory=set)
    rows: set[int] = field(default_factory=set)
    other_library: str | None = None  # one whose models may hold tensors that cannot be seen

    @property
    def ran_torch(self) -> bool:
        """Whether a torch module with parameters was called."""
        return bool(self.trained.batches or self.evaluated.batches)


@dataclass(kw_only=True)
class Answer:
    """What the client's own function returned, before any mod or filter."""

    arrays: Weights
    weight: float | None
    metrics: Numbers
    was_update: bool = False  # it sent a difference, to which the model received has been added
    kept: list[np.ndarray] = field(default_factory=list)  # in the state that its framework keeps for it
    observation: Observation = field(default_factory=Observation)

    @property
    def has_no_data(self) -> bool:
        """As in a template, which only adds a number to the model."""
        return (self.weight or 0) <= 1 and not (self.observation.ran_torch or self.observation.lengths)


@dataclass(kw_only=True)
class Call:
    """One recorded call of a client. `request` is whatever its framework needs to make it again."""

    client: ClientId
    round: int
    received: Weights
    settings: Numbers  # by a name that tells the user where each came from
    answer: Answer
    seconds: float
    seed: int
    has_state: bool = False
    request: Any = None


class ReplayError(Exception):
    """A call that was made again crashed, hung, or cannot be made at all."""


class Clients(Protocol):
    """An app's clients, as the probes use them."""

    weight_name: str
    evaluates_in_training: bool  # the metrics of a training reply are the evaluation of the model received
    sites_hold_their_own_files: bool  # so one path may be other data at each site, outside a simulation

    @property
    def weight_may_count_steps(self) -> bool:
        """Whether the number of batches is a right weight too."""

    def place(self, call: Call) -> str:
        """The file and function that answered."""

    def replay(self, call: Call, model: Weights, settings: Numbers, seed: int) -> Answer:
        """Make the call again, from the state that the client had, with this model and these settings changed."""


def numbers_in(values: Mapping[str, Any]) -> Numbers:
    """The numbers of a mapping; those of a list are named by their places."""
    found = {}
    for name, value in values.items():
        items = (
            {f"{name}[{place}]": one for place, one in enumerate(value)} if isinstance(value, list) else {name: value}
        )
        for key, one in items.items():
            number = one.item() if getattr(one, "ndim", None) == 0 else one
            if isinstance(number, int | float) and not isinstance(number, bool):
                found[str(key)] = number
    return found
