"""FedYogi (Reddi et al. 2021)."""

from typing import Any

import numpy as np

from fltest._base.model import Decay
from fltest.strategies._optimizer import AdaptiveOptimizer


class FedYogi(AdaptiveOptimizer):
    """m = β₁m + (1−β₁)Δ; v = v − (1−β₂)Δ²·sign(v − Δ²); x + ηm/(√v + τ)."""

    second_formula = "v = v - (1 - beta_2) * d**2 * sign(v - d**2)"

    beta_2: Decay = 0.99

    def second_moment(self, v: np.ndarray, squared: np.ndarray) -> np.ndarray:
        return v - (1 - self.beta_2) * squared * np.sign(v - squared)

    def second_moment_range(self, v: list[Any], squared: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        # Where v and Δ² overlap, rounding decides the sign.
        least, most = ((1 - self.beta_2) * end for end in squared)
        return v[0] + np.where(v[1] < squared[0], least, -most), v[1] + np.where(v[0] > squared[1], -least, most)
