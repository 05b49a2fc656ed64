"""Following the calls of an app's strategy, which show its rounds more surely than its messages do."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fltest._base.arrays import digest
from fltest._base.rounds import Reply
from fltest.apps import debugging
from fltest.apps.errors import place_of
from fltest.apps.recording import RoundRecorder
from fltest.checks._replay import numbers_in
from fltest.config.spec import RunSpec
from fltest.frameworks.flower.app.aggregation import Aggregation
from fltest.frameworks.flower.app.clients import FlowerClients
from fltest.frameworks.flower.app.definitions import describe_strategy
from fltest.frameworks.flower.app.exchanges import Exchanges, Trained
from fltest.frameworks.flower.app.messages import LEGACY_WEIGHT
from fltest.frameworks.flower.app.releases import found, intercept


class ServerListener(Exchanges):
    """Hooks into every strategy of the app. `rounds` replaces the app's own number, if it is not None."""

    def __init__(self, spec: RunSpec, recorder: RoundRecorder, clients: FlowerClients, rounds: int | None) -> None:
        super().__init__(spec, recorder, clients)
        self._rounds, self._is_aggregating = rounds, False
        hooks: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("configure_train", "configure_fit"), self._configure),
            **dict.fromkeys(("aggregate_train", "aggregate_fit"), self._aggregate),
            "aggregate_evaluate": self._aggregate_evaluation,
            "initialize_parameters": self._initialise,
            "start": self._start,
        }
        for base in filter(None, map(found, ("flwr.serverapp.strategy:Strategy", "flwr.server.strategy:Strategy"))):
            intercept(base, {name: functools.partial(self._hooked, hook) for name, hook in hooks.items()})

    def _hooked(self, hook: Callable[..., Any], instance: Any, method: Any) -> Any:
        @functools.wraps(method)
        def hooked(*arguments: Any, **options: Any) -> Any:
            return hook(instance, method, inspect.signature(method).bind(*arguments, **options))

        return method if self._is_aggregating else hooked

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
        later: list[Trained] = []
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
                self._trained.append(Trained(unmasked[client][0], Reply(client, arrays, weight or 0.0)))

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
