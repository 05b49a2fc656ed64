"""FedAdagrad (Reddi et al. 2021)."""

import numpy as np

from fltest._base.model import Decay
from fltest.strategies._optimizer import AdaptiveOptimizer


class FedAdagrad(AdaptiveOptimizer):
    """m = β₁m + (1−β₁)Δ; v = v + Δ²; x + ηm/(√v + τ)."""

    second_formula = "v = v + d**2"

    beta_1: Decay = 0.0

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return v + squared
