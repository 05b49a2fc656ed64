"""The example-weighted mean."""

from typing import Any

from fltest._base.arrays import Weights
from fltest._base.model import NonNegative
from fltest.strategies.base import Round, Strategy


class FedAvg(Strategy):
    """x + Δ, Δ being the example-weighted mean update."""

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        return round.mean(round.shares), None


class FedProx(FedAvg):
    """FedAvg; clients add (μ/2)·‖w − x‖² to their loss."""

    mu: NonNegative = 0.1
