"""A client's examples in seeded batches."""

from collections.abc import Iterator

import numpy as np
import torch


class ShuffledBatches:
    """Each pass over them is an epoch in a new order."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor, size: int, rng: np.random.Generator) -> None:
        self._x, self._y, self._rng = x, y, rng
        whole, rest = divmod(len(y), size)
        # BatchNorm cannot train on one example, so a last one joins the batch before it.
        self.sizes = [size] * (whole - 1) + [size + 1] if whole and rest == 1 else [size] * whole + [rest] * (rest > 0)

    def __len__(self) -> int:
        return len(self.sizes)

    def next_order(self) -> np.ndarray:
        """The examples' places in the next epoch."""
        return self._rng.permutation(len(self._y))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for batch in torch.from_numpy(self.next_order()).to(self._y.device).split(self.sizes):
            yield self._x.index_select(0, batch), self._y.index_select(0, batch)
