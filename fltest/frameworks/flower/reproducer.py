"""The part of a reproducer that drives one of Flower's strategies and mods, with no network."""

from functools import partial
from typing import Any

from fltest._base.errors import FLTestError
from fltest.config.spec import RunSpec
from fltest.frameworks.drivers import Code, Driver, call, implementation_call, tailored
from fltest.frameworks.flower.catalog import build_strategy, mod_for, own_arguments, secure_arguments
from fltest.strategies.multi_krum import MultiKrum
from fltest.strategies.trimmed_mean import TrimmedMean
from fltest.tasks.synthetic import Scenario

_QUIET = ["import os", 'os.environ["FLWR_TELEMETRY_ENABLED"] = "0"', "from types import SimpleNamespace"]
_MESSAGE_API = Driver(
    [
        "from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict",
        "from flwr.app import Error  #? fails",
        "from flwr.clientapp import mod as mods  #? mod",
        "from flwr.serverapp import strategy as strategies",
        "from flwr.supercore.task_identity import TaskIdentity",
    ],
    """\
def record(model):
    return ArrayRecord({name: Array(array) for name, array in model.items()})


def answer(task, reply):
    if reply is None:  #? fails
        return Message(Error(0, "failed"), reply_to=task)  #? fails
    metrics, sent = {"num-examples": reply[0]}, dict(reply[1])
    metrics |= {name: float(sent.pop(name)) for name in list(sent) if name.startswith("extra/")}  #? extras
    message = Message(RecordDict({"arrays": record(sent), "metrics": MetricRecord(metrics)}), reply_to=task)
    message = MOD(task, None, lambda *_: message)  #? mod
    if message.has_error():  #? mod
        raise RuntimeError(message.error.reason)  #? mod
    return message


def aggregate(model, rounds):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # as in a running ServerApp
    strategy, arrays = STRATEGY, record(model)
    for number, replies in enumerate(rounds, start=1):
        grid = SimpleNamespace(get_node_ids=lambda: [100 + client for client in replies])
        tasks = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        tasks = {task.metadata.dst_node_id: task for task in tasks}
        messages = [answer(tasks[100 + client], reply) for client, reply in replies.items()]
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
    for number, replies in enumerate(rounds, start=1):
        clients = {client: SimpleNamespace(cid=str(client)) for client in replies}
        manager = SimpleNamespace(num_available=lambda: len(clients), sample=lambda *_, **__: list(clients.values()))
        strategy.configure_fit(number, parameters, manager)
        results, failures = [], []
        failures = [RuntimeError("failed") for reply in replies.values() if reply is None]  #? fails
        replies = {client: reply for client, reply in replies.items() if reply}  #? fails
        losses = [float(sent["extra/loss"]) for _, sent in replies.values()]  #? extras
        strategy.evaluate_fn = lambda *_: (np.mean(losses), {})  # the server's loss  #? extras
        for client, (count, sent) in replies.items():
            arrays = ndarrays_to_parameters([sent[name] for name in model if name in sent])
            results.append((clients[client], FitRes(Status(Code.OK, ""), arrays, count, {})))
        parameters = strategy.aggregate_fit(number, results, failures)[0] or parameters
    return dict(zip(model, parameters_to_ndarrays(parameters)))
""",
)
_LEGACY_WORKFLOW = Driver(
    [
        "from copy import deepcopy",
        "from flwr.app import Context, RecordDict",
        "from flwr.app import Error, Message  #? fails",
        "from flwr.client import ClientApp, NumPyClient, mod as mods",
        "from flwr.common import ndarrays_to_parameters",
        "from flwr.server import LegacyContext, ServerConfig, strategy as strategies, workflow",
        "from flwr.supercore.task_identity import TaskIdentity",
    ],
    """\
def aggregate(model, rounds):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # as in a running ServerApp
    parameters, done = ndarrays_to_parameters(list(model.values())), []
    strategy = STRATEGY
    strategy.evaluate = lambda number, parameters: done.append(parameters)
    nodes = {100 + place: Context(1, 100 + place, {}, RecordDict(), {}) for place in range(len(rounds[0]))}

    def reply_of(node):  # here Flower sets the order, by the nodes' ids
        replies = rounds[len(done) - 1]
        return replies[sorted(replies)[node - 100]]

    def client_fn(context):
        def fit(self, parameters, config):
            count, sent = reply_of(context.node_id)
            return [sent[name] for name in model if name in sent], count, {}

        return type("Client", (NumPyClient,), {"fit": fit})().to_client()

    def call(message, app=ClientApp(client_fn, mods=[MOD])):
        node = message.metadata.dst_node_id
        if message.content.array_records and not reply_of(node):  #? fails
            return Message(Error(0, "failed"), reply_to=message)  #? fails
        return app(deepcopy(message), nodes[node])

    grid = SimpleNamespace(get_node_ids=nodes.keys, run=SimpleNamespace(run_id=1))
    grid.send_and_receive = lambda messages, timeout=None: [call(message) for message in messages]
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(len(rounds)), strategy)
    workflow.DefaultWorkflow(WORKFLOW)(grid, context)
    return dict(zip(model, context.state["parameters"].to_numpy_ndarrays()))
""",
)


class _AsSource:
    """Stands for Flower's module of strategies, so that the script builds the very one that the adapter does."""

    def __getattr__(self, name: str) -> Any:
        return partial(call, f"strategies.{name}")


def driver(spec: RunSpec, scenario: Scenario) -> Driver:
    """For either API."""
    definition, secure, count = spec.strategy.definition(), secure_arguments(spec), scenario.num_clients
    legacy = spec.framework == "flwr_legacy" or secure is not None
    if spec.failure_rate and isinstance(definition, TrimmedMean | MultiKrum):
        raise FLTestError("FLTest sets this class's arguments anew for each round's number of replies")
    options: dict[str, Any] = {"min_train_nodes": count, "min_available_nodes": count}
    if legacy:
        options = {"min_fit_clients": count, "min_evaluate_clients": 0, "min_available_clients": count}
        options |= {"fraction_evaluate": 0.0, "initial_parameters": Code("parameters")}
    if spec.implementation:
        lines, strategy = implementation_call(spec, options | own_arguments(spec, legacy=legacy))
    else:
        lines, strategy = [], build_strategy(_AsSource(), spec, options, legacy=legacy)
    name, arguments = mod_for(definition) or ("", None)
    template = (_LEGACY_WORKFLOW if name else _LEGACY_API) if legacy else _MESSAGE_API
    imports, function = tailored(
        template, fails=bool(spec.failure_rate), mod=bool(name), extras=bool(definition.extra_names)
    )
    function = function.replace("MOD", call(f"mods.{name}", **arguments) if arguments else f"mods.{name}")
    function = function.replace("WORKFLOW", call("workflow.SecAggPlusWorkflow", **secure) if secure else "")
    return Driver([*_QUIET, *imports, *lines], function.replace("STRATEGY", strategy))
