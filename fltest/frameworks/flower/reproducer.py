"""The part of a reproducer that drives one of Flower's strategies, with no server and no client."""

from functools import partial
from typing import Any

from fltest.config.spec import RunSpec
from fltest.frameworks.drivers import Code, Driver, call, implementation_call
from fltest.frameworks.flower.catalog import build_strategy, own_arguments
from fltest.tasks.synthetic import Scenario

_QUIET = ["import os", 'os.environ["FLWR_TELEMETRY_ENABLED"] = "0"', "from types import SimpleNamespace"]
_MESSAGE_API = Driver(
    [
        "from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict",
        "from flwr.serverapp import strategy as strategies",
        "from flwr.supercore.task_identity import TaskIdentity",
    ],
    """\
def record(model):
    return ArrayRecord({name: Array(array) for name, array in model.items()})


def aggregate(model, rounds):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # as in a running ServerApp
    strategy = STRATEGY
    arrays, grid = record(model), SimpleNamespace(get_node_ids=lambda: [100 + client for client in rounds[0]])
    for number, replies in enumerate(rounds, start=1):
        tasks = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        tasks, messages = {task.metadata.dst_node_id: task for task in tasks}, []
        for client, (count, sent) in replies.items():
            content = RecordDict({"arrays": record(sent), "metrics": MetricRecord({"num-examples": count})})
            messages.append(Message(content, reply_to=tasks[100 + client]))
        arrays = strategy.aggregate_train(number, messages)[0] or arrays
    return {name: array.numpy() for name, array in arrays.items()}
""",
)
_LEGACY_API = Driver(
    [
        "from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays",
        "from flwr.server import strategy as strategies",
    ],
    """\
def aggregate(model, rounds):
    parameters = ndarrays_to_parameters(list(model.values()))
    strategy = STRATEGY
    clients = {client: SimpleNamespace(cid=str(client)) for client in rounds[0]}
    manager = SimpleNamespace(num_available=lambda: len(clients), sample=lambda *_, **__: list(clients.values()))
    for number, replies in enumerate(rounds, start=1):
        strategy.configure_fit(number, parameters, manager)
        results = []
        for client, (count, sent) in replies.items():
            arrays = ndarrays_to_parameters([sent[name] for name in model])
            results.append((clients[client], FitRes(Status(Code.OK, ""), arrays, count, {})))
        parameters = strategy.aggregate_fit(number, results, [])[0] or parameters
    return dict(zip(model, parameters_to_ndarrays(parameters)))
""",
)


class _AsSource:
    """Stands for Flower's module of strategies, so that the script builds the very one that the adapter does."""

    def __getattr__(self, name: str) -> Any:
        return partial(call, f"strategies.{name}")


def driver(spec: RunSpec, scenario: Scenario) -> Driver:
    """For either API."""
    legacy, count = spec.framework == "flwr_legacy", spec.num_clients
    options: dict[str, Any] = {"min_train_nodes": count, "min_available_nodes": count}
    if legacy:
        options = {"min_fit_clients": count, "min_evaluate_clients": 0, "min_available_clients": count}
        options["initial_parameters"] = Code("parameters")
    if spec.implementation:
        lines, strategy = implementation_call(spec, options | own_arguments(spec, legacy=legacy))
    else:
        lines, strategy = [], build_strategy(_AsSource(), spec, options, legacy=legacy)
    imports, function = _LEGACY_API if legacy else _MESSAGE_API
    return Driver([*_QUIET, *imports, *lines], function.replace("STRATEGY", strategy))
