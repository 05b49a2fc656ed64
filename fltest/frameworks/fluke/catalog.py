"""fluke's server for each strategy. Imports no fluke."""

from typing import Any

from fltest.strategies import Strategy
from fltest.strategies.fedadagrad import FedAdagrad
from fltest.strategies.fedadam import FedAdam
from fltest.strategies.fedavg import FedAvg
from fltest.strategies.fedavgm import FedAvgM
from fltest.strategies.fednova import FedNova
from fltest.strategies.fedprox import FedProx
from fltest.strategies.fedyogi import FedYogi
from fltest.strategies.scaffold import Scaffold

_ALGORITHMS = "fluke.algorithms"
_CLIENTS = {
    FedProx: f"{_ALGORITHMS}.fedprox.FedProxClient",
    FedNova: f"{_ALGORITHMS}.fednova.FedNovaClient",
    Scaffold: f"{_ALGORITHMS}.scaffold.SCAFFOLDClient",
}


def server_for(strategy: Strategy) -> tuple[str, dict[str, Any]] | None:
    """Its class's path and its arguments, if fluke has one that takes these parameters."""
    if type(strategy) in (FedAvg, FedProx):
        return "fluke.server.Server", {"weighted": True}
    if type(strategy) is FedAvgM and strategy.eta == 1:
        return f"{_ALGORITHMS}.fedavgm.FedAVGMServer", {"weighted": True, "momentum": strategy.beta}
    if type(strategy) is FedNova:
        return f"{_ALGORITHMS}.fednova.FedNovaServer", {"weighted": True}
    if type(strategy) is Scaffold:
        return f"{_ALGORITHMS}.scaffold.SCAFFOLDServer", {"weighted": False, "global_step": strategy.eta}
    if not isinstance(strategy, FedAdagrad | FedAdam | FedYogi):
        return None
    if strategy.initial_v or getattr(strategy, "bias_correction", False):
        return None
    arguments = {
        "weighted": True,
        "mode": type(strategy).__name__.removeprefix("Fed").lower(),
        "lr": strategy.eta,
        "tau": strategy.tau,
        "beta1": strategy.beta_1,
        **({} if isinstance(strategy, FedAdagrad) else {"beta2": strategy.beta_2}),
    }
    return f"{_ALGORITHMS}.fedopt.FedOptServer", arguments


def client_for(strategy: Strategy) -> str:
    """The path of the client's class that goes with that server."""
    return _CLIENTS.get(type(strategy), "fluke.client.Client")
