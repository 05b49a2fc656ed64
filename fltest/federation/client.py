"""A client as a backend calls it: the task trains, and the call is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest.federation.context import Context
from fltest.trace.format import ReplyEntry


@dataclass(frozen=True)
class Client:
    """The client that trains on one shard."""

    _cell: Context
    _index: int
    _node: str

    def fit(
        self, weights: Mapping[str, Any], round: int, settings: Mapping[str, Any] | None = None
    ) -> tuple[Weights, int]:
        """Train for one round, counted from 1. Returns the model to send and the number of examples.

        `settings` are as the framework delivered them, `proximal_mu` included; the default is the spec's.
        """
        cell, index = self._cell, self._index
        place = f"client {index} failed in round {round}"
        with cell.lock, cell.recording_errors(place), cell.training(index, round):
            received = {name: np.asarray(array) for name, array in weights.items()}
            told = cell.settings() | cell.spec.strategy.definition().told() if settings is None else dict(settings)
            reply, used, kept = cell.task.train(index, round, received, told, cell.kept_by(index))
            entry = ReplyEntry(
                client=int(index),
                weight=reply.weight,
                node=self._node,
                told={"round": round, **used},
                metrics=dict(reply.metrics),
            )
            cell.add_reply(entry, received, reply.arrays, kept)
        return reply.arrays, int(reply.weight)
