"""APPFL's aggregator for each strategy. Imports no APPFL."""

import math
from typing import Any

from fltest.strategies import Strategy
from fltest.strategies.fedadagrad import FedAdagrad
from fltest.strategies.fedadam import FedAdam
from fltest.strategies.fedavg import FedAvg
from fltest.strategies.fedavgm import FedAvgM
from fltest.strategies.fedprox import FedProx
from fltest.strategies.fedyogi import FedYogi


def aggregator_for(strategy: Strategy) -> tuple[str, dict[str, Any]] | None:
    """Its class's name and its settings, if APPFL has one that takes these parameters."""
    weighted = {"client_weights_mode": "sample_size"}
    if type(strategy) in (FedAvg, FedProx):
        return "FedAvgAggregator", weighted
    if type(strategy) is FedAvgM and strategy.eta == 1:
        return "FedAvgMAggregator", {**weighted, "server_momentum_param_1": strategy.beta}
    if not isinstance(strategy, FedAdagrad | FedAdam | FedYogi) or getattr(strategy, "bias_correction", False):
        return None
    if not math.isclose(strategy.initial_v, strategy.tau**2):  # where APPFL starts it, as Reddi et al. do
        return None
    settings = {
        "server_learning_rate": strategy.eta,
        "server_adapt_param": strategy.tau,
        "server_momentum_param_1": strategy.beta_1,
        **({} if isinstance(strategy, FedAdagrad) else {"server_momentum_param_2": strategy.beta_2}),
    }
    return f"{type(strategy).__name__}Aggregator", {**weighted, **settings}
