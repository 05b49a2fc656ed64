"""A round of a federation: what went out, what came back, and what came of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from fltest._base.arrays import Weights

ClientId = int | str
Told = Mapping[str, float | str]


@dataclass(frozen=True)
class Layout:
    """The model's own types, by name. A framework may hand a counter back as a float, so arrays cannot say."""

    dtypes: Mapping[str, str]
    trainable: Sequence[str]

    @cached_property
    def floats(self) -> list[str]:
        """The names of the floating-point tensors."""
        return [name for name, dtype in self.dtypes.items() if "float" in dtype]


def is_usual_buffer(name: str) -> bool:
    """Whether this is what torch or Keras calls a statistic of BatchNorm."""
    return re.search(r"(running_(mean|var)|moving_(mean|variance))(:0)?$", name) is not None


def usual_layout(dtypes: Mapping[str, str]) -> Layout:
    """Where nothing says which tensors are trainable: all floating-point ones but those statistics."""
    return Layout(dtypes, [name for name in Layout(dtypes, ()).floats if not is_usual_buffer(name)])


@dataclass(frozen=True)
class Reply:
    """What one client sent back. `weight` is usually its number of examples."""

    client: ClientId
    arrays: Weights
    weight: float
    extras: Weights = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    status: Literal["ok", "failed"] = "ok"


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """What reached one client. `received` loads the model, so that only one is in memory at a time."""

    client: ClientId
    node: str  # who the framework said was called
    told: Told
    received: Callable[[], Weights]


@dataclass(frozen=True, kw_only=True)
class Round:
    """`model` went out to the clients `drawn` (None if unknown), and `result` was made of the `replies`."""

    number: int
    model: Weights
    layout: Layout
    replies: Sequence[Reply]
    drawn: Sequence[ClientId] | None = None
    deliveries: Sequence[Delivery] = ()
    result: Weights = field(default_factory=dict)

    @property
    def weights(self) -> np.ndarray:
        """Each reply's weight."""
        return np.array([reply.weight for reply in self.replies], np.float64)

    @property
    def shares(self) -> np.ndarray:
        """The weights, scaled to sum to 1."""
        return self.weights / self.weights.sum()

    def stack(self, name: str) -> np.ndarray:
        """One tensor of every reply, in float64."""
        return np.stack([reply.arrays[name] for reply in self.replies], dtype=np.float64)

    def combine(self, name: str, shares: np.ndarray) -> np.ndarray:
        """The weighted sum of one tensor, in float64."""
        total = np.zeros(self.model[name].shape)
        for share, reply in zip(shares, self.replies, strict=True):
            if share:
                total += np.multiply(reply.arrays[name], share, dtype=np.float64)
        return total

    def mean(self, shares: np.ndarray) -> Weights:
        """The weighted sum of every tensor."""
        return {name: self.combine(name, shares) for name in self.model}
