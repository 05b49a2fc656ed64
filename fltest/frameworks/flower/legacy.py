"""The `flwr_legacy` backend: flwr.server.strategy and NumPyClient."""

from typing import Any

from flwr.client import ClientApp, NumPyClient
from flwr.common import Context, NDArrays, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server import strategy as strategies

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest.config.spec import aggregation_source
from fltest.federation.facade import Federation, open_federation
from fltest.frameworks.flower.catalog import build_strategy
from fltest.frameworks.flower.launch import launch


def run(federation: Federation) -> None:
    """Train the cell on Flower's legacy API."""
    scratch = str(federation.scratch)

    def client_fn(context: Context) -> Any:
        return _Client(scratch, int(context.node_config["partition-id"]), context.node_id).to_client()

    def server_fn(context: Context) -> ServerAppComponents:
        with federation._cell.recording_errors():
            config = ServerConfig(num_rounds=federation.spec.num_rounds)
            return ServerAppComponents(strategy=_strategy(federation), config=config)

    launch(federation, ServerApp(server_fn=server_fn), ClientApp(client_fn=client_fn))


def _named(federation: Federation, arrays: NDArrays) -> Weights:
    """This API sends a bare list, in the order of the model's tensors. A wrong length shows in the audit."""
    names = list(federation._cell.task.initial)
    names += [f"array {place}" for place in range(len(names), len(arrays))]
    return dict(zip(names, arrays, strict=False))


class _Client(NumPyClient):
    def __init__(self, scratch: str, index: int, node: int) -> None:
        self._scratch, self._index, self._node = scratch, index, node

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Any]]:
        federation = open_federation(self._scratch)
        settings = {key: config[key] for key in federation.settings()}
        weights, count = federation.client(self._index, self._node).fit(
            _named(federation, parameters),
            config["server_round"],
            {**settings, "proximal_mu": config.get("proximal_mu", 0.0)},
        )
        return [weights[name] for name in federation._cell.task.initial], count, {"client": self._index}


def _strategy(federation: Federation) -> Any:
    spec = federation.spec
    options = {
        "fraction_evaluate": 0.0,
        "min_fit_clients": spec.num_clients,
        "min_evaluate_clients": 0,
        "min_available_clients": spec.num_clients,
        "initial_parameters": ndarrays_to_parameters(list(federation.initial_weights().values())),
        "on_fit_config_fn": lambda round: {"server_round": round, **federation.settings()},
    }
    if aggregation_source(spec) == "supplied":
        strategy: Any = _Supplied(federation, **options)
    else:
        strategy = build_strategy(strategies, spec, options, legacy=True)
    aggregate = strategy.aggregate_fit

    def checked(server_round: int, results: list[Any], failures: list[Any]) -> Any:
        with federation._cell.recording_errors():
            if failures:  # Flower would aggregate the rest
                raise FLTestError(f"a client failed in round {server_round}: {failures[0]}")
            if order := federation._cell.reply_order():
                results = sorted(results, key=lambda result: order[result[1].metrics["client"]])
            return aggregate(server_round, results, failures)

    def on_model(server_round: int, parameters: Any) -> None:
        if server_round:
            federation.on_round(_named(federation, parameters_to_ndarrays(parameters)))

    strategy.aggregate_fit, strategy.evaluate = checked, on_model
    return strategy


class _Supplied(strategies.FedAvg):
    def __init__(self, federation: Federation, **options: Any) -> None:
        super().__init__(**options)
        self._federation = federation

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        pairs = [
            (_named(self._federation, parameters_to_ndarrays(result.parameters)), result.num_examples)
            for _, result in results
        ]
        return ndarrays_to_parameters(list(self._federation.aggregate(pairs).values())), {}
