"""Server momentum (Hsu et al. 2019)."""

from typing import Any

import numpy as np

from fltest._base.model import Decay, Positive
from fltest.strategies._optimizer import ServerOptimizer
from fltest.strategies._precision import Precision
from fltest.strategies._steps import MEAN, NEW_MODEL, UPDATE, Step


class FedAvgM(ServerOptimizer):
    """v = βv + Δ; x + ηv."""

    eta: Positive = 1.0
    beta: Decay = 0.9

    def steps(self) -> list[Step]:
        momentum = Step("momentum", "m = beta * m + d", "m = d", "m = 0")
        return [UPDATE, MEAN, momentum, Step("step", "d = eta * m"), NEW_MODEL]

    def step(self, delta: np.ndarray, moments: Any) -> tuple[np.ndarray, Any]:
        velocity = delta if moments is None else self.beta * moments + delta
        return self.eta * velocity, velocity

    def step_bound(
        self, delta: np.ndarray, slack: np.ndarray, moments: Any, errors: Any, precision: Precision
    ) -> tuple[np.ndarray, Any]:
        error = (0.0 if errors is None else self.beta * errors) + 2 * slack + 2 * precision.epsilon * np.abs(moments)
        return self.eta * error, error
