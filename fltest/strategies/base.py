"""What a formula takes and gives."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fltest._base.arrays import Weights
from fltest._base.hooks import Params


@dataclass(frozen=True, kw_only=True)
class Round:
    """The global model that went out, and the models and example counts that came back."""

    model: Weights
    replies: list[Weights]
    counts: list[int]
    floats: list[str]  # by the model's own types: a framework may hand a counter back as a float
    trainable: list[str]

    @property
    def shares(self) -> np.ndarray:
        return np.array(self.counts, np.float64) / sum(self.counts)

    def stack(self, name: str) -> np.ndarray:
        return np.stack([reply[name] for reply in self.replies], dtype=np.float64)

    def combine(self, name: str, shares: np.ndarray) -> np.ndarray:
        total = np.zeros(self.model[name].shape)
        for share, reply in zip(shares, self.replies, strict=True):
            if share:
                total += np.multiply(reply[name], share, dtype=np.float64)
        return total

    def mean(self, shares: np.ndarray) -> Weights:
        return {name: self.combine(name, shares) for name in self.model}


class Strategy(Params):
    """An aggregation rule and its parameters."""

    has_state: ClassVar[bool] = False

    def aggregate(self, round: Round, state: Any, rng: "np.random.Generator") -> tuple[Weights, Any]:
        """The next global model in float64, and the next state. The first state is None."""
        raise NotImplementedError
