"""The `flwr` backend: ServerApp, ClientApp and flwr.serverapp.strategy."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest.config.spec import aggregation_source
from fltest.federation.facade import Federation, open_federation
from fltest.frameworks.flower.catalog import build_strategy
from fltest.frameworks.flower.launch import launch

try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp import strategy as strategies
except ImportError as error:
    raise FLTestError(f"this Flower release has no Message API strategies ({error}); use flwr_legacy") from error


def run(federation: Federation) -> None:
    """Train the cell on Flower's Message API."""
    launch(federation, _server_app(federation), _client_app(str(federation.scratch)))


def to_record(weights: Weights) -> ArrayRecord:
    """A model as Flower's record."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in weights.items()})


def to_weights(record: ArrayRecord) -> Weights:
    """Flower's record as a model."""
    return {name: array.numpy() for name, array in record.items()}


def _client_app(scratch: str) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        federation = open_federation(scratch)
        config: Any = message.content.config_records["config"]
        index = int(context.node_config["partition-id"])
        settings = {key: config[key] for key in federation.settings()}
        weights, count = federation.client(index, context.node_id).fit(
            to_weights(message.content.array_records["arrays"]),
            config["server-round"],
            {**settings, "proximal_mu": config.get("proximal-mu", 0.0)},
        )
        content = {
            "arrays": to_record(weights),
            "metrics": MetricRecord({"num-examples": count}),
            "sender": ConfigRecord({"client": index}),
        }
        return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]

    return app


def _server_app(federation: Federation) -> ServerApp:
    spec, app = federation.spec, ServerApp()

    def on_model(round: int, arrays: ArrayRecord) -> None:
        if round:
            federation.on_round(to_weights(arrays))

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with federation._cell.recording_errors():
            _strategy(federation).start(
                grid=grid,
                initial_arrays=to_record(federation.initial_weights()),
                num_rounds=spec.num_rounds,
                timeout=1e7,  # the cell's own timeout decides
                train_config=ConfigRecord(federation.settings()),
                evaluate_fn=on_model,
            )

    return app


def _strategy(federation: Federation) -> Any:
    spec = federation.spec
    # Without the minimums, sampling races with the nodes' registration.
    options = {"fraction_evaluate": 0.0, "min_train_nodes": spec.num_clients, "min_available_nodes": spec.num_clients}
    if aggregation_source(spec) == "supplied":
        strategy: Any = _Supplied(federation, **options)
    else:
        strategy = build_strategy(strategies, spec, options, legacy=False)
    aggregate = strategy.aggregate_train

    def checked(server_round: int, replies: Iterable[Message]) -> Any:
        replies = list(replies)
        for reply in replies:
            if reply.has_error():  # Flower would log it and aggregate the rest
                raise FLTestError(f"a client failed in round {server_round}: {reply.error.reason}")
        if order := federation._cell.reply_order():
            replies.sort(key=lambda reply: order[reply.content["sender"]["client"]])  # type: ignore[index]
        return aggregate(server_round, replies)

    strategy.aggregate_train = checked
    return strategy


class _Supplied(strategies.FedAvg):
    def __init__(self, federation: Federation, **options: Any) -> None:
        super().__init__(**options)
        self._federation = federation

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, None]:
        contents: list[Any] = [reply.content for reply in replies]
        pairs = [(to_weights(content["arrays"]), content["metrics"]["num-examples"]) for content in contents]
        return to_record(self._federation.aggregate(pairs)), None
