"""Following the app's server: its strategy's calls where it has one, and otherwise the messages alone."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flwr.common import ndarrays_to_parameters

from fltest._base.arrays import Weights, digest
from fltest._base.errors import CannotRunError
from fltest._base.rounds import ClientId, Reply
from fltest._base.seeds import derive_seed
from fltest.apps.errors import place_of
from fltest.apps.recording import AggregateAgain, RoundRecorder
from fltest.checks._replay import Answer, numbers_in, were_modified
from fltest.config.spec import RunSpec
from fltest.frameworks.flower.app.clients import FIRST_NODE, FlowerClients
from fltest.frameworks.flower.app.definitions import describe_strategy
from fltest.frameworks.flower.app.messages import (
    LEGACY_WEIGHT,
    answer_in,
    arrays_in,
    arrays_of_parameters,
    kind_of,
    model_in,
    put_model,
)
from fltest.trace.format import Server

Item = TypeVar("Item")
_LEAST_NODES = ("min_available", "min_train", "min_fit", "min_evaluate")
_OWN_LOOP = Server(place="the ServerApp's own loop", definition=None, claims_definition=False, sends_global_model=False)


@dataclass(frozen=True)
class _Trained:
    received: Weights
    reply: Reply


class ServerListener:
    """`rounds` replaces the app's own number, if it is not None."""

    def __init__(self, spec: RunSpec, recorder: RoundRecorder, clients: FlowerClients, rounds: int | None) -> None:
        self._spec, self._recorder, self._clients, self._rounds = spec, recorder, clients, rounds
        self._trained: list[_Trained] = []
        self._evaluated: list[tuple[ClientId, Answer]] = []
        self._awaits_strategy = self._is_aggregating = False

    def listen_to(self, base: Any) -> None:
        """Intercept these methods on every instance of a Strategy class. Calls through `super()` go their own way."""
        hooks: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("configure_train", "configure_fit"), self._configure),
            **dict.fromkeys(("aggregate_train", "aggregate_fit"), self._aggregate),
            "aggregate_evaluate": self._aggregate_evaluation,
            "initialize_parameters": self._prepare,
            "start": self._start,
        }

        def intercepting(strategy: Any, name: str) -> Any:
            found = object.__getattribute__(strategy, name)
            if name not in hooks or self._is_aggregating or not callable(found):
                return found

            @functools.wraps(found)
            def hooked(*arguments: Any, **options: Any) -> Any:
                return hooks[name](strategy, found, inspect.signature(found).bind(*arguments, **options))

            return hooked

        base.__getattribute__ = intercepting

    def in_arrival_order(self, replies: list[Item], node_of: Callable[[Item], int]) -> list[Item]:
        """A seeded order that changes from round to round, so that a run repeats and a place means nothing."""
        seed, round = self._spec.seed, self._recorder.number
        return sorted(replies, key=lambda reply: derive_seed(seed, "arrival", round, node_of(reply)))

    def exchange(self, client: int, message: Any, call: Callable[[int, int, Any], Any]) -> Any:
        """Make one call of a client, and note it."""
        kind, received = kind_of(message), model_in(message)
        if self._trained and received and self._shows_result(client, kind, received):
            self.close(received)
        reply = call(client, self._recorder.number - (kind == "evaluate" and self._recorder.number > 1), message)
        answer = answer_in(reply, self._clients.weight_name)
        if kind == "train" and answer.arrays:
            weight = 1.0 if answer.weight is None else answer.weight
            self._trained.append(_Trained(received, Reply(client, answer.arrays, weight)))
        elif kind == "evaluate" and reply.has_content():
            self._evaluated.append((client, answer))
        return reply

    def _shows_result(self, client: int, kind: str, model: Weights) -> bool:
        """Without a strategy, a round's aggregate is the next model that goes out."""
        if self._awaits_strategy:
            return kind == "train" and any(one.reply.client == client for one in self._trained)
        is_again = any(one.reply.client == client for one in self._trained)
        return kind == "evaluate" or is_again or digest(model) != digest(self._trained[0].received)

    def close(self, result: Weights | None) -> None:
        """End a round that no strategy aggregated, if one is open."""
        if self._trained:
            self._begin(None, _OWN_LOOP, None)
            self._recorder.end(result)

    def _begin(self, strategy: Any, server: Server, again: AggregateAgain | None) -> None:
        trained, self._trained = sorted(self._trained, key=lambda one: one.reply.client), []
        self._awaits_strategy = False
        self._recorder.begin(
            strategy, server, trained[0].received, [(one.reply, one.received) for one in trained], again
        )

    def _start(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        if self._rounds and "num_rounds" in given.signature.parameters:
            given.arguments["num_rounds"] = self._rounds
        self._recorder.model = None  # the app may hand it any model
        return self._prepare(strategy, method, given)

    def _prepare(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        """A strategy would wait for ever for nodes that are not there."""
        clients = self._clients
        clients.weight_name = getattr(strategy, "weighted_by_key", clients.weight_name)
        if hasattr(strategy, "aggregate_fit"):
            clients.weight_name = LEGACY_WEIGHT
        limits = {f"{start}_{end}" for start in _LEAST_NODES for end in ("nodes", "clients")}
        least = int(max((value for name, value in numbers_in(vars(strategy)).items() if name in limits), default=0))
        if least > clients.nodes and ("num_clients" in self._spec.stated or self._recorder.number > 1):
            raise CannotRunError(
                f"{place_of(strategy)} waits for {least} nodes, and there are {clients.nodes}; "
                f"give --nodes {least} (`num_clients` in a config)"
            )
        clients.nodes = max(clients.nodes, least)
        return method(*given.args, **given.kwargs)

    def _configure(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        self._awaits_strategy = not self._trained
        return self._prepare(strategy, method, given)

    def _aggregate(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        (round_key, round), key = next(iter(given.arguments.items())), list(given.arguments)[1]
        is_legacy, items = hasattr(strategy, "aggregate_fit"), list(given.arguments[key])
        if is_legacy:  # they come in the order of a set of futures
            items = self.in_arrival_order(items, lambda pair: pair[0].node_id)
        given.arguments[key] = items
        unchanged = self._recorder.model or (self._trained[0].received if self._trained else {})

        def model_of(returned: Any) -> Weights:
            arrays = returned[0] if returned else None
            return {} if not arrays else arrays_of_parameters(arrays) if is_legacy else arrays_in(arrays)

        def replay(replies: Sequence[Reply], ahead: int) -> tuple[Weights, bool]:
            given.arguments[round_key] = round + ahead
            given.arguments[key], read = (_legacy_results if is_legacy else _messages)(items, replies)
            before, model = read(), model_of(method(*given.args, **given.kwargs))
            return model, were_modified(before, read())

        is_seen, self._is_aggregating = bool(self._trained), True
        try:
            if is_seen:
                self._begin(strategy, describe_strategy(strategy, len(self._trained)), replay)
            returned = method(*given.args, **given.kwargs)
        finally:
            self._is_aggregating = False
        if is_seen:
            self._recorder.end(model_of(returned) or unchanged)
        elif self._clients.has_trained:
            self._recorder.end_unseen(describe_strategy(strategy, len(items)), model_of(returned) or unchanged)
        return returned

    def _aggregate_evaluation(self, strategy: Any, method: Any, given: inspect.BoundArguments) -> Any:
        answers, self._evaluated = self._evaluated, []
        is_legacy = hasattr(strategy, "aggregate_fit")
        if is_legacy:
            key = list(given.arguments)[1]
            given.arguments[key] = self.in_arrival_order(list(given.arguments[key]), lambda pair: pair[0].node_id)
        returned = method(*given.args, **given.kwargs)
        reported = {**returned[1], "loss": returned[0]} if is_legacy and returned else returned or {}
        function = getattr(
            strategy, "evaluate_metrics_aggr_fn", getattr(strategy, "evaluate_metrics_aggregation_fn", None)
        )
        places = [place_of(code) for code in (method, function) if code]
        self._recorder.evaluation(
            answers, numbers_in(reported), next((one for one in places if ", " in one), places[0])
        )
        return returned


def _messages(messages: list[Any], replies: Sequence[Reply]) -> tuple[list[Any], Callable[[], list[Weights]]]:
    """The real messages with these arrays and in this order, and a function that reads those arrays again."""
    by_client = {message.metadata.src_node_id - FIRST_NODE: message for message in messages}
    chosen = {reply.client: by_client.pop(reply.client) for reply in replies}
    records = [put_model(chosen[reply.client], reply.arrays) for reply in replies]
    return [*chosen.values(), *by_client.values()], lambda: list(map(arrays_in, records))


def _legacy_results(results: list[Any], replies: Sequence[Reply]) -> tuple[list[Any], Callable[[], list[Weights]]]:
    by_client = {proxy.node_id - FIRST_NODE: (proxy, result) for proxy, result in results}
    made = [ndarrays_to_parameters(list(reply.arrays.values())) for reply in replies]
    for reply, parameters in zip(replies, made, strict=True):
        by_client[reply.client][1].parameters = parameters
    return [by_client[reply.client] for reply in replies], lambda: list(map(arrays_of_parameters, made))
