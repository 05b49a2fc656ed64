"""Flower's own privacy mods on a cell's clients."""

import importlib
from typing import Any

from fltest._base.errors import PlannedFailureError
from fltest.federation.context import Context
from fltest.federation.facade import open_federation
from fltest.frameworks.flower.catalog import mod_for
from fltest.frameworks.flower.nodes import index_of


def mods_of(scratch: str, *, legacy: bool) -> list[Any]:
    """The strategy's mod, if it has one, inside one that records its errors and the masked model that it sends."""
    if not (wanted := mod_for(open_federation(scratch)._cell.strategy)):
        return []
    name, arguments = wanted
    mod = getattr(importlib.import_module("flwr.client.mod" if legacy else "flwr.clientapp.mod"), name)

    def watching(message: Any, context: Any, call_next: Any) -> Any:
        cell, index = open_federation(scratch)._cell, index_of(context)
        try:
            reply = call_next(message, context)
        except Exception as error:
            if cell.failure_of(index, cell.open_round()):  # also a mod that stumbles over a malformed reply
                raise PlannedFailureError from error
            with cell.recording_errors(f"client {index}'s {name} failed in round {cell.open_round()}"):
                raise
        if name == "secaggplus_mod":
            _record_masked(cell, index, reply)
        return reply

    return [watching, mod if arguments is None else mod(**arguments)]


def _record_masked(cell: Context, index: int, reply: Any) -> None:
    from flwr.common import bytes_to_ndarray
    from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

    if masked := reply.content.get(RECORD_KEY_CONFIGS, {}).get(Key.MASKED_PARAMETERS):
        _, *arrays = map(bytes_to_ndarray, masked)  # the first is its example count
        cell.add_seen(index, dict(zip(cell.shared.initial, arrays, strict=False)))
