"""Participation and delivery: who trained, and on what."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fltest._base.arrays import Weights, conform, digest, is_float, layout_problem
from fltest.audit.evidence import Receipt
from fltest.records.findings import Finding


def missing_round(round: int, num_rounds: int) -> Finding:
    message = f"the round never finished: the run ended after {round - 1} of {num_rounds} rounds"
    return Finding(round=round, stage="participation", cause="round_missing", message=message)


def check_participation(round: int, receipts: list[Receipt], num_clients: int) -> Finding | None:
    calls = Counter(receipt.node for receipt in receipts)
    if repeated := [receipt for receipt in receipts if calls[receipt.node] > 1]:
        message = f"client {repeated[0].client} trained {calls[repeated[0].node]} times"
        return Finding(round=round, stage="participation", cause="client_repeated", message=message)
    if len(calls) != num_clients:
        absent = sorted(set(range(num_clients)) - {receipt.client for receipt in receipts})
        message = f"{len(calls)} of {num_clients} clients trained; missing: {', '.join(map(str, absent))}"
        return Finding(round=round, stage="participation", cause="client_missing", message=message)
    return None


def _delivery(round: int, cause: str, message: str, **numbers: object) -> Finding:
    return Finding.model_validate({"round": round, "stage": "delivery", "cause": cause, "message": message, **numbers})


def check_instructions(
    round: int, receipts: list[Receipt], settings: Mapping[str, float | str], shards: dict[str, int]
) -> Finding | None:
    """`shards` remembers each node's shard from the rounds before."""
    shard, holders = Counter(receipt.client for receipt in receipts).most_common(1)[0]
    if holders > 1:
        return _delivery(round, "wrong_shard", f"{holders} clients trained on shard {shard}")
    for receipt in receipts:
        who = f"client {receipt.client}"
        if shards.setdefault(receipt.node, receipt.client) != receipt.client:
            return _delivery(round, "wrong_shard", f"client {shards[receipt.node]} moved to shard {receipt.client}")
        if receipt.round != round:
            return _delivery(round, "wrong_round", f"{who} was told that this is round {receipt.round}")
        for name, wanted in settings.items():
            if receipt.settings[name] != wanted:
                message = f"{who} trained with {name} {receipt.settings[name]}, not {wanted}"
                return _delivery(round, f"wrong_{name}", message)
    return None


def check_received(
    round: int, client: int, received: Weights, sent: Weights, template: Weights, earlier: list[str]
) -> Finding | None:
    """`earlier` holds the digests of the global models so far, the initial one first."""
    if problem := layout_problem(received, sent):
        return _delivery(round, "wrong_layout", f"in client {client}'s model, {problem[1]}", tensor=problem[0])
    differing = [name for name in sent if not _same(received[name], sent[name], template[name])]
    if not differing:
        return None
    errors = {name: float(np.max(np.abs(received[name].astype(np.float64) - sent[name]))) for name in differing}
    tensor = max(errors, key=errors.__getitem__)
    mark = digest(conform(received, template))
    if mark in earlier[:-1]:
        age = earlier.index(mark)
        cause, what = ("stale_model", f"a stale model: {f'that of round {age}' if age else 'the initial weights'}")
    elif all(np.array_equal(received[name], sent[name].astype(np.float16)) for name in differing):
        cause, what = "float16_down", "the model rounded to float16"
    elif round == 1:
        cause, what = "initial_weights_lost", "other weights than the initial ones"
    else:
        cause, what = "wrong_model", "a model that is not the last round's, and no known explanation fits"
    return _delivery(round, cause, f"client {client} received {what}", tensor=tensor, error=errors[tensor], bound=0.0)


def _same(received: np.ndarray, sent: np.ndarray, like: np.ndarray) -> bool:
    if np.array_equal(received, sent):
        return True
    # A server that keeps float64 may send the model in its own type, which is all that a client loads.
    first, second = (conform({"": array}, {"": like})[""] for array in (received, sent))
    return np.array_equal(first, second, equal_nan=is_float(like))
