"""Each fault in Flower, by its name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
from flwr.app import MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy, fedavg

from fltest.federation.facade import Federation
from fltest.frameworks.flower.inprocess import FIRST_CLIENT_NODE
from fltest.frameworks.flower.modern import run, to_record, to_weights
from fltest.frameworks.planted.faults import Patches, Planted, Replies, Task, as_backend, patched


def _plant_and_run(planted: Planted, federation: Federation) -> None:
    real_start, real_call, real_mean = Strategy.start, ClientApp.__call__, fedavg.aggregate_arrayrecords
    real_sample, real_metrics, real_train = (
        fedavg.sample_nodes,
        fedavg.aggregate_metricrecords,
        fedavg.FedAvg.aggregate_train,
    )
    fault, memory = planted.fault, planted.memory

    def changed(change: Any, nodes: list[int]) -> list[int]:
        return [FIRST_CLIENT_NODE + client for client in change([node - FIRST_CLIENT_NODE for node in nodes], memory)]

    def sample(*arguments: Any) -> Any:
        chosen, everyone = real_sample(*arguments)
        return changed(fault.sample, chosen) if len(chosen) < len(everyone) else chosen, everyone

    def start(self: Any, *, initial_arrays: Any, num_rounds: int, **rest: Any) -> Any:
        rounds, initial = planted.start(num_rounds, to_weights(initial_arrays))
        configure = self.configure_train

        def redirected(*arguments: Any) -> Any:
            messages = configure(*arguments)
            nodes = changed(fault.called, [message.metadata.dst_node_id for message in messages])
            for message, node in zip(messages, nodes, strict=True):
                message.metadata.dst_node_id = node
            return messages

        self.configure_train = redirected
        return real_start(self, initial_arrays=to_record(initial), num_rounds=rounds, **rest)

    def call(self: Any, message: Any, context: Any) -> Any:
        content, config = message.content, message.content["config"]
        if message.metadata.message_type == "evaluate":
            content["arrays"] = to_record(planted.evaluate(to_weights(content["arrays"])))
            return real_call(self, message, context)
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

    def train(self: Any, server_round: int, replies: Any) -> Any:
        arrays, metrics = real_train(self, server_round, replies)
        return to_record(fault.without_replies(memory.model, memory)) if arrays is None else arrays, metrics

    def metrics(records: list[Any], key: str) -> Any:
        for record in records:
            record["metrics"][key] = fault.evaluation_weight(record["metrics"][key], memory)
        return real_metrics(records, key)

    with (
        patch.object(fedavg, "sample_nodes", sample),
        patch.object(fedavg, "aggregate_metricrecords", metrics),
        patch.object(fedavg.FedAvg, "aggregate_train", train),
        patch.object(Strategy, "start", start),
        patch.object(ClientApp, "__call__", call),
        patch.object(fedavg, "aggregate_arrayrecords", mean),
    ):
        run(federation)


def _with_state(choose: Callable[[RecordDict], RecordDict]) -> Patches:
    """The ClientApp gets the state that `choose` makes of one that all nodes share."""

    def patches() -> list[Any]:
        real_call, shared = ClientApp.__call__, RecordDict()

        def call(self: Any, message: Any, context: Any) -> Any:
            context.state = choose(shared)
            return real_call(self, message, context)

        return [patch.object(ClientApp, "__call__", call)]

    return patches


def _without_masks() -> list[Any]:
    def zeros(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        return [np.zeros(shape, np.int64) for shape in shapes]

    names = (
        "flwr.client.mod.secure_aggregation.secaggplus_mod",
        "flwr.server.workflow.secure_aggregation.secaggplus_workflow",
    )
    return [patch.object(import_module(name), "pseudo_rand_gen", zeros) for name in names]


def _doing_nothing(module: str, function: str) -> Patches:
    return lambda: [patch(f"flwr.clientapp.mod.{module}.{function}", lambda *_, **__: None)]


# In parts that only this framework has.
OWN_FAULTS: dict[str, Patches] = {
    "client_state_lost": _with_state(lambda shared: RecordDict()),
    "client_state_shared": _with_state(lambda shared: shared),
    "masks_left_out": _without_masks,
    "clipping_mod_idle": _doing_nothing("centraldp_mods", "compute_clip_model_update"),
    "local_noise_left_out": _doing_nothing("localdp_mod", "add_gaussian_noise_inplace"),
}


def __getattr__(name: str) -> Any:
    return patched(OWN_FAULTS[name], run) if name in OWN_FAULTS else as_backend(name, _plant_and_run)
