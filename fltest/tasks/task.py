"""What a federation needs of any task."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from fltest._base.arrays import Weights
from fltest._base.rounds import Layout, Told
from fltest.strategies._definition import Work


class Batches(Protocol):
    """A client's pairs of input and target tensors. Each pass over them is the next epoch."""

    def __iter__(self) -> Iterator[tuple[Any, Any]]: ...

    def __len__(self) -> int: ...


# A framework's own local training, given the batches and the loss. It starts from the model that it has received, and
# returns the new one, with any tensors of the strategy's own.
Trainer = Callable[[Batches, Callable[[Any, Any], Any]], Weights]


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One client's part in one round. `model` is whole: it has the tensors that are `local` too."""

    client: int
    round: int
    model: Weights
    told: dict[str, Any]
    local: Collection[str] = ()
    correction: Weights = field(default_factory=dict)  # added to each gradient
    needs_loss: bool = False
    peers: Callable[[], Sequence[int]] = tuple  # the clients whose replies will count, this one among them
    trainer: Trainer | None = None


class Trained(NamedTuple):
    """The whole model that a client made, the weight that it claims, and the settings that it really used."""

    model: Weights
    weight: int
    told: Told
    work: Work
    metrics: dict[str, float]


class Task(Protocol):
    """A model, and what a client makes of it. `tied_to` gives, for each tensor, the first name that it goes by."""

    initial: Weights
    layout: Layout
    tied_to: Mapping[str, str]

    def train(self, assignment: Assignment) -> Trained:
        """Carry it out."""

    def evaluate_on(self, client: int, model: Weights) -> tuple[dict[str, float], int]:
        """The `accuracy` and `loss` of a whole model on the client's held-out examples, and their number."""
