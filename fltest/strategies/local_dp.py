"""Local differential privacy by the Gaussian mechanism (Dwork and Roth 2014, theorem A.1)."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from fltest._base.model import NonNegative, Positive
from fltest._base.rounds import Round
from fltest.strategies._clipping import Clipping


class LocalDp(Clipping):
    """Each client clips its update to C and adds noise of deviation s·√(2·ln(1.25/δ))/ε. Then FedAvg."""

    is_random_on_clients = True

    sensitivity: NonNegative = 0.0
    epsilon: Positive = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5

    @property
    def noise_on_each(self) -> float:
        """The deviation of a client's noise."""
        return self.sensitivity * math.sqrt(2 * math.log(1.25 / self.delta)) / self.epsilon

    def noise_deviation(self, clip_norm: float, round: Round) -> float:
        return self.noise_on_each * float(np.linalg.norm(round.shares))

    def warning(self, round: Round) -> str | None:
        if self.sensitivity >= self.clip_norm:
            return None
        return f"sensitivity {self.sensitivity:g} is below clip_norm, so the noise is less than this epsilon needs"
