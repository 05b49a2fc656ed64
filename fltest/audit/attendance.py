"""Participation and delivery: who trained, and on what."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fltest._base.arrays import Weights, conform, digest, is_float, layout_problem
from fltest._base.rounds import ClientId, Delivery, Round, Told
from fltest.records.findings import Finding


def missing_round(round: int, num_rounds: int) -> Finding:
    """The finding of a federation that ended before this round."""
    message = f"the round never finished: the run ended after {round - 1} of {num_rounds} rounds"
    return Finding(round=round, stage="participation", cause="round_missing", message=message)


def check_participation(round: int, deliveries: Sequence[Delivery], drawn: Sequence[ClientId] | None) -> Finding | None:
    """Whether every client that was drawn trained exactly once."""
    calls = Counter(delivery.node for delivery in deliveries)
    if repeated := [delivery for delivery in deliveries if calls[delivery.node] > 1]:
        message = f"client {repeated[0].client} trained {calls[repeated[0].node]} times"
        return Finding(round=round, stage="participation", cause="client_repeated", message=message)
    if drawn is not None and len(calls) != len(drawn):
        present = {delivery.client for delivery in deliveries}
        absent = ", ".join(str(client) for client in drawn if client not in present)
        message = f"{len(calls)} of {len(drawn)} clients trained; missing: {absent}"
        return Finding(round=round, stage="participation", cause="client_missing", message=message)
    return None


def check_replies(round: Round) -> Finding | None:
    """Whether every reply has the model's tensors."""
    for reply in round.replies:
        if problem := layout_problem(reply.arrays, round.model):
            message = f"in client {reply.client}'s reply, {problem[1]}"
            return Finding(
                round=round.number, stage="participation", cause="wrong_layout", message=message, tensor=problem[0]
            )
    return None


def _delivery(round: int, cause: str, message: str, **numbers: object) -> Finding:
    return Finding.model_validate({"round": round, "stage": "delivery", "cause": cause, "message": message, **numbers})


def check_instructions(round: Round, settings: Told, shards: dict[str, ClientId]) -> Finding | None:
    """Whether each client was told what it should be, as far as it says. `shards` remembers each node's shard."""
    number = round.number
    shard, holders = Counter(delivery.client for delivery in round.deliveries).most_common(1)[0]
    if holders > 1:
        return _delivery(number, "wrong_shard", f"{holders} clients trained on shard {shard}")
    for delivery in round.deliveries:
        who, told = f"client {delivery.client}", delivery.told
        if shards.setdefault(delivery.node, delivery.client) != delivery.client:
            return _delivery(number, "wrong_shard", f"client {shards[delivery.node]} moved to shard {delivery.client}")
        if told.get("round", number) != number:
            return _delivery(number, "wrong_round", f"{who} was told that this is round {_shown(told['round'])}")
        for name, wanted in settings.items():
            if told.get(name, wanted) != wanted:
                message = f"{who} trained with {name} {_shown(told[name])}, not {_shown(wanted)}"
                return _delivery(number, f"wrong_{name}", message)
    return None


def _shown(value: float | str) -> str:
    return str(value).removesuffix(".0")


def check_received(
    round: Round, delivery: Delivery, template: Weights, earlier: Mapping[str, int | None]
) -> Finding | None:
    """Whether a client received the round's model. `earlier` has each older model's round (None for the initial)."""
    client, received, sent = delivery.client, delivery.received(), round.model
    if problem := layout_problem(received, sent):
        return _delivery(round.number, "wrong_layout", f"in client {client}'s model, {problem[1]}", tensor=problem[0])
    differing = [name for name in sent if not _same(received[name], sent[name], template[name])]
    if not differing:
        return None
    errors = {name: float(np.max(np.abs(received[name].astype(np.float64) - sent[name]))) for name in differing}
    tensor = max(errors, key=errors.__getitem__)
    mark = digest(conform(received, template))
    if mark in earlier:
        which = "the initial weights" if earlier[mark] is None else f"that of round {earlier[mark]}"
        cause, what = "stale_model", f"a stale model: {which}"
    elif all(np.array_equal(received[name], sent[name].astype(np.float16)) for name in differing):
        cause, what = "float16_down", "the model rounded to float16"
    elif not earlier:
        cause, what = "initial_weights_lost", "other weights than the initial ones"
    else:
        cause, what = "wrong_model", "a model that is not the last round's, and no known explanation fits"
    return _delivery(
        round.number, cause, f"client {client} received {what}", tensor=tensor, error=errors[tensor], bound=0.0
    )


def _same(received: np.ndarray, sent: np.ndarray, like: np.ndarray) -> bool:
    if np.array_equal(received, sent):
        return True
    # A server that keeps float64 may send the model in its own type, which is all that a client loads.
    first, second = (conform({"": array}, {"": like})[""] for array in (received, sent))
    return np.array_equal(first, second, equal_nan=is_float(like))
