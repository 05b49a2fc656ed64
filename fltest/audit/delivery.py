"""Delivery: what each client was told, and which model it trained from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, conform, is_float, layout_problem, update_of
from fltest._base.rounds import ClientId, Delivery, Round
from fltest.audit.description import listed
from fltest.audit.lineage import Lineage
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.trace.format import Header


class DeliveryCheck:
    """Remembers each node's shard, and what each client kept."""

    def __init__(self, strategy: Strategy, initial: Weights, header: Header, lineage: Lineage) -> None:
        self._lineage = lineage
        self._initial, self._may_change = initial, header.settings_may_change
        self._defined = strategy.told()
        self._settings = {**header.settings, **self._defined}
        self._is_first = True
        self._shards: dict[str, ClientId] = {}
        self._states: dict[ClientId, str] = {}  # the digest of what each one last kept
        self._changes: dict[str, str] = {}

    def notes(self) -> list[str]:
        """The first change of each setting that the server was free to change."""
        return list(self._changes.values())

    def check(self, round: Round) -> Iterator[Finding]:
        """The round's first wrong instruction, its first wrong model, and its first wrong state."""
        received = (self._check_received(round, delivery) for delivery in round.deliveries)
        for findings in (self._check_instructions(round), filter(None, received), self._check_states(round)):
            if finding := next(findings, None):
                yield finding
        self._is_first = False
        self._states |= {delivery.client: delivery.state[1] for delivery in round.deliveries}

    def _check_states(self, round: Round) -> Iterator[Finding]:
        left = {delivery.client: delivery.state[1] for delivery in round.deliveries}
        for delivery in round.deliveries:
            client, found = delivery.client, delivery.state[0]
            if found == self._states.get(client, ""):
                continue
            owners = [other for other, state in (*self._states.items(), *left.items()) if state == found]
            if not found:
                yield _finding(round, "state_lost", f"client {client} lost what it had kept from its last round")
            elif owners and owners[0] != client:
                yield _finding(round, "state_mixed_up", f"client {client} was given what client {owners[0]} had kept")
            else:
                yield _finding(
                    round, "wrong_state", f"client {client} was given another state than the one that it kept"
                )

    def _check_instructions(self, round: Round) -> Iterator[Finding]:
        shard, holders = Counter(delivery.client for delivery in round.deliveries).most_common(1)[0]
        if holders > 1:
            yield _finding(round, "wrong_shard", f"{holders} clients trained on shard {shard}")
        for delivery in round.deliveries:
            who, told = f"client {delivery.client}", delivery.told
            if (before := self._shards.setdefault(delivery.node, delivery.client)) != delivery.client:
                yield _finding(round, "wrong_shard", f"client {before} moved to shard {delivery.client}")
            if told.get("round", round.number) != round.number:
                yield _finding(round, "wrong_round", f"{who} was told that this is round {_shown(told['round'])}")
            for name, wanted in self._settings.items():
                if told.get(name, wanted) != wanted:
                    message = f"{who} trained with {name} {_shown(told[name])}, not {_shown(wanted)}"
                    # Without a setting of its own, the algorithm is not changed but absent.
                    if self._may_change and (told[name] or name not in self._defined):
                        self._changes.setdefault(
                            name, f"the implementation changed {name}: in round {round.number}, {message}"
                        )
                    else:
                        yield _finding(round, f"wrong_{name}", message)

    def _check_received(self, round: Round, delivery: Delivery) -> Finding | None:
        client, received, sent = delivery.client, delivery.received(), round.model
        if problem := layout_problem(received, sent):
            return _finding(round, "wrong_layout", f"in client {client}'s model, {problem[1]}", tensor=problem[0])
        differing = [name for name in sent if not _same(received[name], sent[name], self._initial[name])]
        if not differing:
            return None
        errors = {name: float(np.max(np.abs(update_of(received[name], sent[name])))) for name in differing}
        tensor = max(errors, key=errors.__getitem__)
        origin = self._lineage.origin_of(received, differing, round, client)
        is_part = set(differing).isdisjoint(round.layout.trainable)
        if origin and origin.kind == "global":
            cause, what = "stale_model", f"a stale model: {origin.words}"
        elif origin and is_part:
            cause, what = "buffers_of_other_client", f"the buffers of {origin.words}"
        elif origin:
            cause, what = "model_of_other_client", origin.words
        elif all(np.array_equal(received[name], sent[name].astype(np.float16)) for name in differing):
            cause, what = "float16_down", "the model rounded to float16"
        elif self._is_first:
            cause, what = "initial_weights_lost", "other weights than the initial ones"
        else:
            cause, what = "wrong_model", f"a model that is not the last round's, and differs in {listed(differing)}"
        return _finding(
            round,
            cause,
            f"client {client} received {what}",
            tensor=tensor,
            error=errors[tensor],
            bound=0.0,
            reproduced=origin is not None,
        )


def _finding(round: Round, cause: str, message: str, **numbers: Any) -> Finding:
    return Finding(round=round.number, stage="delivery", cause=cause, message=message, **numbers)


def _shown(value: float | str) -> str:
    return str(value).removesuffix(".0")


def _same(received: np.ndarray, sent: np.ndarray, like: np.ndarray) -> bool:
    if np.array_equal(received, sent):
        return True
    # A server that keeps float64 may send the model in its own type, which is all that a client loads.
    first, second = (conform({"": array}, {"": like})[""] for array in (received, sent))
    return np.array_equal(first, second, equal_nan=is_float(like))
