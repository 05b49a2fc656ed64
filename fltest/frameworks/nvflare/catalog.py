"""Which of NVFlare's workflows runs each strategy. Imports no NVFlare."""

from typing import Any

from fltest.config.spec import RunSpec, abilities_needed
from fltest.strategies import Strategy
from fltest.strategies.fedadagrad import FedAdagrad
from fltest.strategies.fedadam import FedAdam
from fltest.strategies.fedavg import FedAvg
from fltest.strategies.fedavgm import FedAvgM
from fltest.strategies.fedprox import FedProx
from fltest.strategies.scaffold import Scaffold


def _torch_optimizer(strategy: Strategy) -> tuple[str, dict[str, Any]] | None:
    # By exact type: a definition that extends one of these is another algorithm.
    if type(strategy) is FedAvgM:
        return "SGD", {"lr": strategy.eta, "momentum": strategy.beta}
    if type(strategy) is FedAdagrad and not strategy.beta_1:
        return "Adagrad", {"lr": strategy.eta, "eps": strategy.tau, "initial_accumulator_value": strategy.initial_v}
    if type(strategy) is FedAdam and strategy.bias_correction and not strategy.initial_v:
        return "Adam", {"lr": strategy.eta, "betas": [strategy.beta_1, strategy.beta_2], "eps": strategy.tau}
    return None


def _is_scaffold(strategy: Strategy) -> bool:
    return type(strategy) is Scaffold and strategy.eta == 1


def has_workflow(strategy: Strategy) -> bool:
    """Whether one of NVFlare's workflows is this strategy, with these parameters."""
    return type(strategy) in (FedAvg, FedProx) or _is_scaffold(strategy) or _torch_optimizer(strategy) is not None


def uses_scaffold(spec: RunSpec) -> bool:
    """Whether NVFlare's Scaffold controller runs the cell, which carries control variates beside the model."""
    return not spec.implementation and _is_scaffold(spec.strategy.definition())


def server_optimizer(spec: RunSpec) -> dict[str, Any] | None:
    """FedOpt's `optimizer_args`, or None where the FedAvg controller runs the strategy."""
    optimizer = None if spec.implementation else _torch_optimizer(spec.strategy.definition())
    return {"path": f"torch.optim.{optimizer[0]}", "args": optimizer[1], "config_type": "dict"} if optimizer else None


def uses_recipe(spec: RunSpec) -> bool:
    """Whether the FedOpt recipe runs the cell. Its workflow calls every site, and can only train."""
    return server_optimizer(spec) is not None and not abilities_needed(spec)


def sends_differences(spec: RunSpec) -> bool:
    """Whether the sites send their updates, and not their models."""
    return server_optimizer(spec) is not None
