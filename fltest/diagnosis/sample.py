"""Taking a few elements of every tensor, and the same ones in each round.

The diagnosis can then remember all rounds of a run, however large its model is.
"""

import math
from collections.abc import Sequence

import numpy as np

from fltest._base.arrays import Weights

SIZE = 2048


class Sample:
    """Some elements of a model, spread evenly over each of the tensors named."""

    def __init__(self, model: Weights, names: Sequence[str]) -> None:
        each = math.ceil(SIZE / max(1, len(names)))
        self._places = {
            name: np.linspace(0, model[name].size - 1, min(each, model[name].size)).astype(np.intp) for name in names
        }

    def of(self, weights: Weights, names: Sequence[str] | None = None) -> np.ndarray:
        """Return those elements of a model, from all its tensors or from some, as one float64 vector."""
        parts = [weights[name].take(self._places[name]) for name in (self._places if names is None else names)]
        return np.concatenate([np.empty(0), *parts], dtype=np.float64)
