"""The server optimizers that are torch's own, given the negative mean update as a gradient. Imports no torch."""

from typing import Any

from fltest.strategies import Strategy
from fltest.strategies.fedadagrad import FedAdagrad
from fltest.strategies.fedadam import FedAdam
from fltest.strategies.fedavgm import FedAvgM


def torch_optimizer(strategy: Strategy) -> tuple[str, dict[str, Any]] | None:
    """The name of its class in torch.optim, and its arguments."""
    # By exact type: a definition that extends one of these is another algorithm.
    if type(strategy) is FedAvgM:
        return "SGD", {"lr": strategy.eta, "momentum": strategy.beta}
    if type(strategy) is FedAdagrad and not strategy.beta_1:
        return "Adagrad", {"lr": strategy.eta, "eps": strategy.tau, "initial_accumulator_value": strategy.initial_v}
    if type(strategy) is FedAdam and strategy.bias_correction and not strategy.initial_v:
        return "Adam", {"lr": strategy.eta, "betas": [strategy.beta_1, strategy.beta_2], "eps": strategy.tau}
    return None
