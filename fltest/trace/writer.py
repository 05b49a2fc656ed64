"""Writing a trace. No two calls write one file, so processes can share the folder."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
from safetensors.numpy import save

from fltest._base.arrays import Weights
from fltest._base.files import write_atomically
from fltest._base.rounds import Round
from fltest.trace.format import (
    AGGREGATE_FILE,
    EVALUATION_PREFIX,
    HEADER_FILE,
    INITIAL_FILE,
    ORDER_KEY,
    RECEIVED_FILE,
    REPLY_FILE,
    REPLY_PREFIX,
    ROUND_FILE,
    SEEN_PREFIX,
    SENT_FILE,
    EvaluationEntry,
    Header,
    ReplyEntry,
    RoundEntry,
    round_folder,
)


def write_arrays(file: Path, arrays: Weights) -> None:
    """Save a model as safetensors."""
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(file, save(packed, {ORDER_KEY: json.dumps(list(arrays))}))


def write_start(trace: Path, header: Header, initial: Weights) -> None:
    """Begin a trace."""
    write_arrays(trace / INITIAL_FILE, initial)
    write_atomically(trace / HEADER_FILE, header.model_dump_json(indent=1))


def write_reply(trace: Path, round: int, entry: ReplyEntry, files: Mapping[str, Weights]) -> None:
    """Add one call of a client, with its arrays by file name. The entry goes last: with it, the reply is whole."""
    name = f"{REPLY_PREFIX}{quote(str(entry.client), safe='')[:60]}_{uuid.uuid4().hex[:12]}"
    folder, start = round_folder(trace, round) / name, time.perf_counter()
    for file, arrays in files.items():
        write_arrays(folder / file, arrays)
    entry = entry.model_copy(update={"seconds": time.perf_counter() - start})
    write_atomically(folder / REPLY_FILE, entry.model_dump_json(exclude_defaults=True))


def write_seen(trace: Path, round: int, client: int, arrays: Weights) -> None:
    """Add what the server got of a client's reply."""
    write_arrays(round_folder(trace, round) / f"{SEEN_PREFIX}{client}.safetensors", arrays)


def write_evaluation(trace: Path, round: int, entry: EvaluationEntry) -> None:
    """Add one client's evaluation of a round's new model."""
    file = round_folder(trace, round) / f"{EVALUATION_PREFIX}{uuid.uuid4().hex[:12]}.json"
    write_atomically(file, entry.model_dump_json())


def write_round_entry(trace: Path, round: int, entry: RoundEntry) -> None:
    """Store the server's notes on a round, in place of earlier ones."""
    write_atomically(round_folder(trace, round) / ROUND_FILE, entry.model_dump_json(exclude_defaults=True))


def write_aggregate(trace: Path, round: int, arrays: Weights) -> None:
    """Add a round's new global model."""
    write_arrays(round_folder(trace, round) / AGGREGATE_FILE, arrays)


def write_round(trace: Path, round: Round) -> None:
    """Add a whole round. A client whose delivery was not seen is taken to have received the global model."""
    received = {delivery.client: delivery.received for delivery in round.deliveries}
    for reply in round.replies:
        files = {RECEIVED_FILE: received.get(reply.client, round.model.copy)(), SENT_FILE: reply.arrays}
        write_reply(trace, round.number, ReplyEntry(client=reply.client, weight=float(reply.weight)), files)
    write_aggregate(trace, round.number, round.result)


def write_failing_round(folder: Path, round: Round, expected: Weights | None) -> None:
    """Save one round's models side by side, for a user to compare."""
    for name, model in {"previous": round.model, "new": round.result, "expected": expected}.items():
        if model is not None:
            write_arrays(folder / f"{name}_global.safetensors", model)
    received = ((delivery.client, delivery.received()) for delivery in round.deliveries)
    for side, models in (("received", received), ("sent", ((reply.client, reply.arrays) for reply in round.replies))):
        calls: Counter[object] = Counter()
        for client, model in models:
            calls[client] += 1
            call = f"_call_{calls[client]}" if calls[client] > 1 else ""
            write_arrays(folder / f"client_{quote(str(client), safe='')}{call}_{side}.safetensors", model)
