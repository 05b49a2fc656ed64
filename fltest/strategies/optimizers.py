"""Server optimizers (Hsu et al. 2019; Reddi et al. 2021). They step parameters and average buffers."""

from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.model import Decay, NonNegative, Positive
from fltest.strategies.base import Round, Strategy


class ServerOptimizer(Strategy):
    has_state = True

    def step(self, delta: np.ndarray, moments: Any) -> tuple[np.ndarray, Any]:
        """One tensor's step and next moments. The first moments are None."""
        raise NotImplementedError

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        model = round.mean(round.shares)
        moments = {}
        for name in round.trainable:
            step, moments[name] = self.step(model[name] - round.model[name], state and state[name])
            model[name] = round.model[name] + step
        return model, moments


class FedAvgM(ServerOptimizer):
    """v = βv + Δ; x + ηv."""

    eta: Positive = 1.0
    beta: Decay = 0.9

    def step(self, delta: np.ndarray, moments: Any) -> tuple[np.ndarray, Any]:
        velocity = delta if moments is None else self.beta * moments + delta
        return self.eta * velocity, velocity


class Adaptive(ServerOptimizer):
    eta: Positive = 0.01
    beta_1: Decay = 0.9
    tau: Positive = 1e-3
    initial_v: NonNegative = 0.0

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def step(self, delta: np.ndarray, moments: Any) -> tuple[np.ndarray, Any]:
        m, v = moments or (0.0, np.full_like(delta, self.initial_v))
        m = self.beta_1 * m + (1 - self.beta_1) * delta
        v = self.second_moment(v, delta**2)
        return self.eta * m / (np.sqrt(v) + self.tau), (m, v)


class FedAdagrad(Adaptive):
    """m = β₁m + (1−β₁)Δ; v = v + Δ²; x + ηm/(√v + τ)."""

    beta_1: Decay = 0.0

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return v + squared


class FedAdam(Adaptive):
    """As fedadagrad, with v = β₂v + (1−β₂)Δ². No bias correction."""

    beta_2: Decay = 0.99

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return self.beta_2 * v + (1 - self.beta_2) * squared


class FedYogi(Adaptive):
    """As fedadagrad, with v = v − (1−β₂)Δ²·sign(v − Δ²)."""

    beta_2: Decay = 0.99

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return v - (1 - self.beta_2) * squared * np.sign(v - squared)
