"""A client as a backend calls it: the task trains, and the call is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from fltest._base.arrays import Weights
from fltest.federation.context import CellContext
from fltest.trace.format import RECEIVED_FILE, SENT_FILE, ReplyEntry
from fltest.trace.writer import write_arrays, write_reply


@dataclass(frozen=True)
class Client:
    """The client that trains on one shard."""

    _cell: CellContext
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
        with cell.lock, cell.recording_errors(place), cell.status.training(index, round):
            received = {name: np.asarray(array) for name, array in weights.items()}
            told = cell.settings() | cell.job.spec.strategy.definition().told() if settings is None else dict(settings)
            # In a file, as simulators do not keep a client in one process.
            file = cell.scratch / "clients" / f"{index}.safetensors"
            reply, used, kept = cell.task.train(index, round, received, told, load_file(file) if file.exists() else {})
            if kept:
                write_arrays(file, kept)
            entry = ReplyEntry(
                client=int(index),
                weight=reply.weight,
                node=self._node,
                told={"round": round, **used},
                metrics=dict(reply.metrics),
            )
            arrays = {RECEIVED_FILE: received, SENT_FILE: reply.arrays} if cell.job.records_arrays else {}
            write_reply(cell.trace_folder, cell.status.open_round(), entry, arrays)
        return reply.arrays, int(reply.weight)
