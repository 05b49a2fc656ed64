"""A cell's view of the prepared arrays."""

from functools import cached_property
from pathlib import Path

import numpy as np

from fltest._base.arrays import Examples
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.config.datasets import ARRAYS
from fltest.config.knobs import samples
from fltest.config.spec import RunSpec
from fltest.tasks.partitions import partition


class Data:
    """The clients' shards and the test sample."""

    def __init__(self, folder: Path, spec: RunSpec) -> None:
        self._arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in ARRAYS}
        self._spec = spec
        self._shards: dict[int, Examples] = {}
        self.indices = partition(self._arrays["y_train"], spec)
        self.input_shape: tuple[int, ...] = self._arrays["x_train"].shape[1:]

    def shard(self, client: int) -> Examples:
        """One client's examples."""
        if samples(self._spec):  # so that memory follows a round's clients, and not all
            return self._read("train", self.indices[client])
        if client not in self._shards:
            self._shards[client] = self._read("train", self.indices[client])
        return self._shards[client]

    def held_out(self, client: int) -> Examples:
        """Test examples with the mix of labels of the client's shard, as many as its share of the training data."""
        own, labels = self._arrays["y_train"][self.indices[client]], self._arrays["y_test"]
        size = max(1, round(len(own) * len(labels) / len(self._arrays["y_train"])))
        held, tested = (np.bincount(some, minlength=self._spec.num_classes) for some in (own, labels))
        chances = held[labels] / tested[labels]
        if not chances.any():
            raise FLTestError(f"the test split has no example of any class that client {client} trains on")
        rng = derive_rng(self._spec.partition_seed, "held out", client)
        return self._read("test", rng.choice(len(labels), size, p=chances / chances.sum()))

    @cached_property
    def test(self) -> Examples:
        """The same sample whatever the seed, so that every run is judged on the same images."""
        order = derive_rng(0, "test sample").permutation(len(self._arrays["y_test"]))
        return self._read("test", order[: self._spec.max_test_data_size])

    def _read(self, split: str, indices: np.ndarray) -> Examples:
        x = self._arrays[f"x_{split}"][indices]
        if x.dtype == np.uint8:
            x = np.divide(x, 127.5, dtype=np.float32)
            x -= 1  # mean and deviation 0.5
        return Examples(x, self._arrays[f"y_{split}"][indices])
