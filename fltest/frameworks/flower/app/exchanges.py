"""Recovering the rounds of an app's server from its messages alone."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fltest._base.arrays import Weights, digest
from fltest._base.rounds import ClientId, Reply
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.recording import AggregateAgain, RoundRecorder
from fltest.apps.steps import StepReader
from fltest.checks._replay import Answer
from fltest.config.spec import RunSpec, timing_of
from fltest.frameworks.flower.app.clients import FlowerClients
from fltest.frameworks.flower.app.messages import content_of, kind_of
from fltest.frameworks.flower.app.waiting import Waiting
from fltest.trace.format import Server

Item = TypeVar("Item")
_OWN_LOOP = Server(place="the server's own loop", definition=None, claims_definition=False, sends_global_model=False)


@dataclass(frozen=True)
class Trained:
    """A reply that holds a model, and the model that its client was given."""

    received: Weights
    reply: Reply
    called_in: int | None = None  # the round, if the server did not wait for the reply


class Exchanges:
    """Hears of each message and its reply, and records a round once the next model shows its result."""

    def __init__(self, spec: RunSpec, recorder: RoundRecorder, clients: FlowerClients) -> None:
        self._spec, self._recorder, self._clients = spec, recorder, clients
        self._trained: list[Trained] = []
        self._under_way: dict[str, Trained] = {}  # by ticket
        self._is_asynchronous = timing_of(spec) == "asynchronous"
        self._versions: set[str] = set()  # the digests of the models that were pushed
        self._steps, self._turns = StepReader(), itertools.count(1)
        self._batch: int | None = None  # the turn of the messages that are being sent together
        self._is_in_batch = False  # one of them has held a model
        self._called: set[int] = set()
        self._evaluated: list[tuple[ClientId, Answer]] = []
        self._awaits_strategy = False  # which will then end the round itself
        self.waiting = Waiting(clients)

    def in_arrival_order(self, replies: list[Item], node_of: Callable[[Item], int]) -> list[Item]:
        """A seeded order that changes from round to round, so that a run repeats and a place means nothing."""
        seed, round = self._spec.seed, self._recorder.number
        return sorted(replies, key=lambda reply: derive_seed(seed, "arrival", round, node_of(reply)))

    def exchange(self, client: int, message: Any, call: Callable[[], Any], ticket: str | None) -> Any:
        """Make one call of a client, and note it. The reply is None if it came too late."""
        names, kind, given = self._clients.names, kind_of(message), content_of(message)
        received = names.model_in(given)
        if ticket and received and kind == "train":
            is_late = any(one.called_in != self._recorder.number for one in self._under_way.values())
            self._is_asynchronous |= is_late or bool(self._under_way and self._trained)
        if self._trained and received and not self._is_in_batch and self._shows_result(client, kind, received):
            self._close(received)
        self._is_in_batch = self._batch is not None and (self._is_in_batch or bool(received))
        self._versions.update([digest(received)] if ticket and received else [])
        self._called.update([client] if received else [])
        self.waiting.note_message()
        if (reply := call()) is None:
            return None
        sent = content_of(reply, is_reply=True)
        if kind == "train":
            names.learn(given, sent)
        answer, received = names.answer(sent, kind), names.model_in(given)
        if answer.arrays:
            weight = 1.0 if answer.weight is None else answer.weight
            trained = Trained(received, Reply(client, answer.arrays, weight, start=received, turn=self._batch or 0))
            if ticket:
                self._under_way[ticket] = replace(trained, called_in=self._recorder.number)
            else:
                self._trained.append(trained)
        elif kind == "evaluate" and sent.numbers:
            self._evaluated.append((client, answer))
        return reply

    @contextmanager
    def sending_together(self) -> Iterator[None]:
        """Goes around messages that go out at once. Their models may differ, and are still of one round."""
        self._batch, self._is_in_batch = next(self._turns), False
        try:
            yield
        finally:
            self._batch, self._is_in_batch = None, False

    def note_arrivals(self, tickets: Iterable[str]) -> None:
        """Hear that the server has pulled these replies."""
        for trained in filter(None, (self._under_way.pop(ticket, None) for ticket in tickets)):
            self._trained.append(replace(trained, reply=replace(trained.reply, turn=next(self._turns))))

    def note_handover(self) -> None:
        """Hear that replies are being returned to the server's code."""
        if self._trained and not self._awaits_strategy:
            debugging.note_handover(self._recorder.number)

    def _shows_result(self, client: int, kind: str, model: Weights) -> bool:
        """Without a strategy, a round's aggregate is the next model that goes out."""
        if self._is_asynchronous and self._versions:
            return not self._awaits_strategy and digest(model) not in self._versions
        is_again = any(one.reply.client == client for one in self._trained)
        if self._awaits_strategy:
            return kind == "train" and is_again
        is_new = digest(model) != digest(self._trained[0].received)
        return kind == "evaluate" or (kind == "train" and is_again) or is_new

    def finish(self) -> None:
        """End what is still open when the app has ended."""
        if not self._is_asynchronous or self._recorder.number == 1:  # the last replies may have made no step
            self._close(None)
        if self._recorder.number == 1 and (turns := +self._clients.turns):
            self._recorder.end_without_formula(max(turns.values()), sorted({client for client, _ in turns}))

    def _close(self, result: Weights | None) -> None:
        """End a round that no strategy aggregated, if one is open."""
        if not self._trained:
            return
        later: list[Trained] = []
        if self._is_asynchronous and result:
            before = self._recorder.model or self._trained[0].received
            used = self._steps.replies_in(before, result, [one.reply for one in self._trained])
            later = self._trained[len(used) :]
            self._trained = [replace(one, reply=reply) for one, reply in zip(self._trained, used, strict=False)]
            if self._steps.sign:
                self._recorder.add_warning("the replies were read as differences, as the server adds them to its model")
        self._begin(None, _OWN_LOOP.model_copy(update={"is_asynchronous": self._is_asynchronous}), None)
        self._end(result)
        self._trained = later

    def _begin(self, strategy: Any, server: Server, again: AggregateAgain | None) -> None:
        trained, self._trained = sorted(self._trained, key=lambda one: one.reply.client), []
        self._awaits_strategy, now = False, self._recorder.number
        replies = [
            (replace(one.reply, staleness=one.called_in and now - one.called_in), one.received) for one in trained
        ]
        self._is_asynchronous |= any(reply.staleness for reply, _ in replies)
        self._recorder.begin(strategy, server, trained[0].received, replies, again)

    def _end(self, result: Weights | None, **fields: Any) -> None:
        uncalled = [client for client in range(self._clients.count) if client not in self._called]
        self._recorder.end(result, is_asynchronous=self._is_asynchronous, uncalled=uncalled, **fields)
