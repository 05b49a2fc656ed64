"""Each fault in Flower, by its name."""

from typing import Any
from unittest.mock import patch

from flwr.app import MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy, fedavg

from fltest.federation.facade import Federation
from fltest.frameworks.flower.modern import run, to_record, to_weights
from fltest.frameworks.planted.faults import Planted, Replies, Task, as_backend


def _plant_and_run(planted: Planted, federation: Federation) -> None:
    real_start, real_call, real_mean = Strategy.start, ClientApp.__call__, fedavg.aggregate_arrayrecords

    def start(self: Any, *, initial_arrays: Any, num_rounds: int, **rest: Any) -> Any:
        rounds, initial = planted.start(num_rounds, to_weights(initial_arrays))
        return real_start(self, initial_arrays=to_record(initial), num_rounds=rounds, **rest)

    def call(self: Any, message: Any, context: Any) -> Any:
        content, config = message.content, message.content["config"]
        shard = context.node_config["partition-id"]
        task = planted.deliver(Task(to_weights(content["arrays"]), config["server-round"], config["lr"], shard))
        content["arrays"], config["server-round"], config["lr"] = to_record(task.weights), task.round, task.lr
        context.node_config["partition-id"] = task.shard
        return real_call(self, message, context)

    def mean(records: list[Any], key: str) -> Any:
        def real(replies: Replies) -> Any:
            contents = [RecordDict({"arrays": to_record(w), "metrics": MetricRecord({key: n})}) for w, n in replies]
            return to_weights(real_mean(contents, key))

        replies = [(to_weights(record["arrays"]), record["metrics"][key]) for record in records]
        return to_record(planted.aggregate(replies, real))

    with (
        patch.object(Strategy, "start", start),
        patch.object(ClientApp, "__call__", call),
        patch.object(fedavg, "aggregate_arrayrecords", mean),
    ):
        run(federation)


def __getattr__(name: str) -> Any:
    return as_backend(name, _plant_and_run)
