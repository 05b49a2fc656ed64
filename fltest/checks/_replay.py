"""What a live subject can do again for a check: one call of a client, or one aggregation, with something changed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fltest._base.arrays import Weights, digest, is_same
from fltest._base.rounds import ClientId, Reply
from fltest.checks._observation import Observation, Plant, Stop
from fltest.records.findings import Finding
from fltest.trace.format import MODEL, CallEntry, CallKind
from fltest.trace.trace import Call, Message

PROBED_ROUNDS = 2  # the clients' own calls are recorded in these first rounds only
NO_SECOND_CALL = "a plain script's client cannot be called again"
Numbers = dict[str, float]


class Replayed(NamedTuple):
    """What a strategy made of some rounds: the last model, each round's digest, and whether it changed a reply."""

    model: Weights
    digests: list[str]
    modified_inputs: bool = False


# Aggregates the open round with the first replies, and then further rounds with the others, from a seed.
Aggregate = Callable[[Sequence[Sequence[Reply]], int], Replayed]


def were_modified(before: Sequence[Weights], after: Sequence[Weights]) -> bool:
    """Whether a strategy has changed its replies. To empty one, as Flower does to save memory, is no change."""
    return any(new and not is_same(new, old) for old, new in zip(before, after, strict=True))


@dataclass(kw_only=True)
class Answer:
    """What the client's own function returned, before any mod or filter. `arrays` is its model, if it sent one.

    A call that a probe has stopped has only its observation.
    """

    arrays: Weights
    others: dict[str, Weights] = field(default_factory=dict)  # its other records, bytes, lists and texts
    weight: float | None
    metrics: Numbers
    was_update: bool = False  # it sent a difference, to which the model received has been added
    kept: list[np.ndarray] = field(default_factory=list)  # in the state that its framework keeps for it
    observation: Observation = field(default_factory=Observation)

    def entry(self, client: ClientId, kind: CallKind, **fields: Any) -> CallEntry:
        """Return its account for the trace."""
        return CallEntry(
            client=client, kind=kind, weight=self.weight, metrics=self.metrics, was_update=self.was_update, **fields
        )

    def parts(self) -> dict[str, object]:
        """Return a mark of each thing in it, so that two answers can be compared piece by piece."""
        records = {name: digest(record) for name, record in {**self.others, MODEL: self.arrays}.items() if record}
        return {**{f"metric {name}": repr(value) for name, value in self.metrics.items()}, **records}

    @property
    def has_no_data(self) -> bool:
        """Whether the client seems to hold no data, as a template that only adds a number to the model."""
        return (self.weight or 0) <= 1 and not (self.observation.ran_torch or self.observation.lengths)


class ReplayError(Exception):
    """A call that was made again crashed, hung, or cannot be made at all."""


class SeenEnough(BaseException):
    """Ends a call at the probe's `stop`. The client's own `except Exception` does not catch it."""


class NoReplayError(ReplayError):
    """The subject offers no replay, as a stored trace does not."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a probe makes different in a recorded call."""

    records: Message = field(default_factory=dict)  # in place of those that it was given
    settings: Numbers = field(default_factory=dict)
    like: Call | None = None  # another call, whose seed it gets
    # A call to make first. If it is another client's, both share what they would share in a simulation.
    before: "tuple[Call, Change] | None" = None
    is_afresh: bool = False  # the client's code is loaded anew, and draws on from any seed that it sets on import
    stop: Stop | None = None  # a torch client may be stopped there, so that its epochs cost nothing
    seed: int | None = None  # in place of its own; it also fixes generators that are made without a seed
    plant: Plant | None = None
    filters: Literal["privacy", "all"] | None = None  # the reply goes through them, or up to the last that has a claim

    @property
    def all_settings(self) -> Numbers:
        """Its settings with those of the call before, since a run's config or a script's arguments hold for both."""
        return (self.before[1].settings if self.before else {}) | self.settings


class Setting(NamedTuple):
    """A number that reached a client. It is `owed` an effect unless a mod or the server may be what uses it."""

    value: float
    is_owed: bool = True
    is_read: bool = True  # it was sent to the client, or the client looked it up
    may_be_cached: bool = False  # it is the same in every call, so an earlier one may have used it


class Sequel(NamedTuple):
    """What a server did with some replies: the arrays and numbers of its next messages, and the numbers it printed."""

    sent: Weights
    printed: list[float]


class Reordering(NamedTuple):
    """What a server did with a round's replies: twice in one order, in the opposite one, and with one for all."""

    round: int
    first: Sequel
    again: Sequel
    reversed: Sequel
    alike: Sequel | None  # None if it refused that


class Clients(Protocol):
    """A live subject's clients, as the probes use them."""

    weight_name: str
    evaluates_in_training: bool  # the metrics of a training reply are the evaluation of the model received
    starts_afresh: bool  # a replay has none of what the client remembers of earlier rounds, unless they come `before`
    sites_hold_their_own_files: bool  # so one path may be other data at each site, outside a simulation

    @property
    def weight_may_count_steps(self) -> bool:
        """Whether the number of batches is a right weight too."""

    @property
    def shared_in_simulation(self) -> str | None:
        """What two clients can share in a simulation. It is None if a replay cannot show that."""

    def settings(self, call: Call) -> dict[str, Setting]:
        """Return the numbers that reached the client, under names that say where they came from. Replay it first."""

    def has_state(self, call: Call) -> bool:
        """Whether the client had kept something from an earlier round."""

    def replay(self, call: Call, change: Change) -> Answer:
        """Make the call again, from the client's state then."""

    def reorderings(self) -> Sequence[Reordering]:
        """Return what the server did when replies without a model came in another order, if that was tried."""

    def keep_inputs(self, findings: Sequence[Finding]) -> None:
        """Store what `fltest replay` needs to make these failures again."""


def numbers_in(values: Mapping[str, Any]) -> Numbers:
    """Return the numbers of a mapping. Those of a list are named by their places."""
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
