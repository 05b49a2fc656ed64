"""Following the app's server: its strategy's calls where it has one, and otherwise the messages alone."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fltest._base.arrays import Weights, digest
from fltest._base.rounds import ClientId, Reply
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.errors import place_of
from fltest.apps.recording import AggregateAgain, RoundRecorder
from fltest.apps.steps import StepReader
from fltest.checks._replay import Answer, numbers_in
from fltest.config.spec import RunSpec, timing_of
from fltest.frameworks.flower.app.aggregation import Aggregation
from fltest.frameworks.flower.app.clients import FlowerClients
from fltest.frameworks.flower.app.definitions import describe_strategy
from fltest.frameworks.flower.app.messages import LEGACY_WEIGHT, content_of, kind_of
from fltest.frameworks.flower.app.releases import found, intercept
from fltest.frameworks.flower.app.waiting import Waiting
from fltest.trace.format import Server

Item = TypeVar("Item")
_OWN_LOOP = Server(place="the server's own loop", definition=None, claims_definition=False, sends_global_model=False)


@dataclass(frozen=True)
class _Trained:
    received: Weights
    reply: Reply
    called_in: int | None = None  # the round, if the server did not wait for the reply


class ServerListener:
    """`rounds` replaces the app's own number, if it is not None."""

    def __init__(self, spec: RunSpec, recorder: RoundRecorder, clients: FlowerClients, rounds: int | None) -> None:
        self._spec, self._recorder, self._clients, self._rounds = spec, recorder, clients, rounds
        self._trained: list[_Trained] = []
        self._under_way: dict[str, _Trained] = {}  # by ticket
        self._is_asynchronous = timing_of(spec) == "asynchronous"
        self._versions: set[str] = set()  # the digests of the models that were pushed
        self._steps, self._turns = StepReader(), itertools.count(1)
        self._batch: int | None = None  # the turn of the messages that are being sent together
        self._is_in_batch = False  # one of them has held a model
        self._called: set[int] = set()
        self._evaluated: list[tuple[ClientId, Answer]] = []
        self._awaits_strategy = self._is_aggregating = False
        hooks: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("configure_train", "configure_fit"), self._configure),
            **dict.fromkeys(("aggregate_train", "aggregate_fit"), self._aggregate),
            "aggregate_evaluate": self._aggregate_evaluation,
            "initialize_parameters": self._initialise,
            "start": self._start,
        }
        for base in filter(None, map(found, ("flwr.serverapp.strategy:Strategy", "flwr.server.strategy:Strategy"))):
            intercept(base, {name: functools.partial(self._hooked, hook) for name, hook in hooks.items()})
        self.waiting = Waiting(clients)

    def _hooked(self, hook: Callable[..., Any], instance: Any, method: Any) -> Any:
        @functools.wraps(method)
        def hooked(*arguments: Any, **options: Any) -> Any:
            return hook(instance, method, inspect.signature(method).bind(*arguments, **options))

        return method if self._is_aggregating else hooked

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
            trained = _Trained(received, Reply(client, answer.arrays, weight, start=received, turn=self._batch or 0))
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
        later: list[_Trained] = []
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

    def _start(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        if self._rounds and "num_rounds" in given.signature.parameters:
            given.arguments["num_rounds"] = self._rounds
        return self._initialise(strategy, method, given)

    def _initialise(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        self._recorder.model = None  # the app may hand it any model
        return self._prepare(strategy, method, given)

    def _prepare(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        """A strategy would wait for ever for nodes that are not there."""
        clients, names, numbers = self._clients, self._clients.names, numbers_in(vars(strategy))
        names.of_strategy = getattr(strategy, "arrayrecord_key", names.of_strategy)
        is_legacy = hasattr(strategy, "aggregate_fit")
        names.weight = LEGACY_WEIGHT if is_legacy else getattr(strategy, "weighted_by_key", names.weight)
        stages = ("available", "train", "fit", *(["evaluate"] if numbers.get("fraction_evaluate") else []))
        least = int(max(numbers.get(f"min_{stage}_{end}", 0) for stage in stages for end in ("nodes", "clients")))
        if clients.may_grow and self._recorder.number == 1:
            clients.count = max(clients.count, least)
        elif least > clients.count and not is_legacy:
            raise self.waiting.error(place_of(strategy), least)
        return method(*given.args, **given.kwargs)

    def _configure(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        self._awaits_strategy = not self._trained
        debugging.note_stage(self._recorder.number, "delivery")
        return self._prepare(strategy, method, given)

    def _aggregate(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        call = Aggregation(strategy, method, given, self._clients)
        if call.is_legacy:  # they come in the order of a set of futures
            call.items = self.in_arrival_order(call.items, call.node_of)
        self._take_secure_sum(call)
        later: list[_Trained] = []
        if self._is_asynchronous:  # it may have pulled more replies than it aggregates now
            self._trained, later = self._trained[: len(call.items)], self._trained[len(call.items) :]
        unchanged = self._recorder.model or (self._trained[0].received if self._trained else {})
        is_seen, self._is_aggregating = bool(self._trained), True
        try:
            if is_seen:
                self._begin(strategy, describe_strategy(strategy, len(self._trained)), call.make_again)
            returned = call.make()
        finally:
            self._is_aggregating = False
        if is_seen:
            self._end(call.model_in(returned) or unchanged, is_delegated=call.is_delegated)
            self._versions.update([digest(self._recorder.model or {})] if self._versions else [])
            self._trained = later
        elif self._clients.names.sent:
            self._recorder.end_unseen(
                describe_strategy(strategy, len(call.items)), call.model_in(returned) or unchanged
            )
        return returned

    def _take_secure_sum(self, call: Aggregation) -> None:
        """Under secure aggregation no reply holds a model, and the strategy gets their mean in the place of each."""
        unmasked, self._clients.unmasked = self._clients.unmasked, {}
        items = {client: item for client, item in call.by_client().items() if client in unmasked}
        if items and not self._trained:
            self._recorder.add_unmasked([unmasked[client][1] for client in items], self._clients.masking)
            for client, (arrays, weight) in zip(items, map(call.reply_in, items.values()), strict=True):
                self._trained.append(_Trained(unmasked[client][0], Reply(client, arrays, weight or 0.0)))

    def _aggregate_evaluation(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        answers, self._evaluated = self._evaluated, []
        is_legacy = hasattr(strategy, "aggregate_fit")
        if is_legacy:
            key = list(given.arguments)[1]
            given.arguments[key] = self.in_arrival_order(list(given.arguments[key]), lambda pair: pair[0].node_id)
        debugging.note_stage(self._recorder.number - 1, "evaluation")
        returned = method(*given.args, **given.kwargs)
        reported = {**(returned[1] or {}), "loss": returned[0]} if is_legacy and returned else returned or {}
        function = getattr(
            strategy, "evaluate_metrics_aggr_fn", getattr(strategy, "evaluate_metrics_aggregation_fn", None)
        )
        places = [place_of(code) for code in (method, function) if code]
        self._recorder.evaluation(
            answers, numbers_in(reported), next((one for one in places if ", " in one), places[0])
        )
        return returned
