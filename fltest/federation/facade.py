"""The public face of a cell."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fltest._base.arrays import Weights, copied
from fltest._base.rounds import Reply
from fltest._base.seeds import derive_rng
from fltest.config.spec import RunSpec
from fltest.federation.client import Client
from fltest.federation.context import CellContext
from fltest.federation.formula import FormulaAggregator
from fltest.federation.server import RoundCloser


class Federation:
    """What a backend gets: the spec, the initial weights, the clients, and a callback for each new model."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._cell = CellContext(scratch)
        self.spec: RunSpec = self._cell.job.spec
        self._shuffles_replies = self.spec.implementation is not None

    def initial_weights(self) -> Weights:
        """A copy of the model to start from."""
        return copied(self._cell.task.initial)

    def settings(self) -> dict[str, Any]:
        """What the backend has the framework deliver to each client."""
        return self._cell.settings()

    def client(self, index: int, node: object = None) -> Client:
        """The client that trains on shard `index`. `node` is the framework's own name for it."""
        return Client(self._cell, index, str(index if node is None else node))

    def aggregate(self, replies: Iterable[tuple[Weights, float]]) -> Weights:
        """FLTest's own formula for the spec's strategy, on one round's models and example counts."""
        return self._formula.aggregate([Reply(place, *reply) for place, reply in enumerate(replies)])

    def on_round(self, weights: Mapping[str, Any]) -> None:
        """Call with each round's new global model, before the next round starts."""
        number = self._cell.status.open_round()
        with self._cell.lock, self._cell.recording_errors(f"round {number}"):
            self._closer.close(number, copied(weights))

    def _reply_order(self) -> list[int] | None:
        """Each client's place among this round's replies, or None to leave them as they arrive."""
        size = self.spec.num_clients
        if not self._shuffles_replies:
            return list(range(size)) if self.spec.reply_order == "client" else None
        # Turned by one each round, so that no client keeps its place: code that relies on places must fail.
        places = derive_rng(self.spec.seed, "reply order").permutation(size)
        return ((places + self._cell.status.open_round()) % size).tolist()

    @functools.cached_property
    def _formula(self) -> FormulaAggregator:
        task = self._cell.task
        return FormulaAggregator(
            self.spec.strategy.definition(self.spec.base_dir), task.initial, task.layout, self.spec.seed
        )

    @functools.cached_property
    def _closer(self) -> RoundCloser:
        return RoundCloser(self._cell)


@functools.cache
def open_federation(scratch: str) -> Federation:
    """A simulator's other processes find the cell by its scratch folder."""
    return Federation(Path(scratch))
