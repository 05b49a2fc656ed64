"""FedProx (Li et al. 2020)."""

from fltest._base.model import NonNegative
from fltest.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg; clients add (μ/2)·‖w − x‖² to their loss."""

    mu: NonNegative = 0.1

    def told(self) -> dict[str, float]:
        return {"proximal_mu": self.mu}
