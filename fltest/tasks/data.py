"""A cell's view of the prepared arrays."""

from functools import cached_property
from pathlib import Path

import numpy as np

from fltest._base.arrays import Examples
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.config.knobs import DISTANCE_LOSSES, samples
from fltest.config.spec import RunSpec
from fltest.data.catalog import ARRAYS
from fltest.tasks.partitions import partition


class Data:
    """The clients' shards and the test sample."""

    def __init__(self, folder: Path, spec: RunSpec) -> None:
        self._arrays = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in _files(folder)}
        self._spec = spec
        self._shards: dict[int, Examples] = {}
        self.indices = partition(self._arrays["y_train"], spec, self._arrays.get("client_train"))
        # Under a distance, targets are standardised, so that one learning rate suits any unit.
        self._offset, self._unit = np.float32(0), np.float32(1)
        if spec.task == "regression" and spec.loss_fn in DISTANCE_LOSSES:
            targets = self._arrays["y_train"]
            deviation = targets.std(axis=0, dtype=np.float64).astype(np.float32)
            self._offset, self._unit = (
                targets.mean(axis=0, dtype=np.float64).astype(np.float32),
                deviation + (deviation == 0),
            )
        self.input_shape: tuple[int, ...] = self._arrays["x_train"].shape[1:]

    def shard(self, client: int) -> Examples:
        """One client's examples."""
        if samples(self._spec):  # so that memory follows a round's clients, and not all
            return self._read("train", self.indices[client])
        if client not in self._shards:
            self._shards[client] = self._read("train", self.indices[client])
        return self._shards[client]

    def held_out(self, client: int) -> Examples:
        """The test rows of the client's site; or else as many as its share of the data, with its mix of labels."""
        sites = self._arrays.get("client_test") if self._spec.data_distribution == "natural" else None
        if sites is not None and len(rows := np.flatnonzero(sites == client)):
            return self._read("test", rows)
        own, labels = self._arrays["y_train"][self.indices[client]], self._arrays["y_test"]
        size = max(1, round(len(own) * len(labels) / len(self._arrays["y_train"])))
        rng = derive_rng(self._spec.partition_seed, "held out", client)
        if self._spec.task == "regression":
            return self._read("test", rng.choice(len(labels), size))
        held, tested = (np.bincount(some, minlength=self._spec.num_classes) for some in (own, labels))
        chances = held[labels] / tested[labels]
        if not chances.any():
            raise FLTestError(f"the test split has no example of any class that client {client} trains on")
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
        y = self._arrays[f"y_{split}"][indices]
        return Examples(x, (y - self._offset) / self._unit if self._spec.task == "regression" else y)

    def in_own_units(self, values: np.ndarray) -> np.ndarray:
        """Targets or predictions as the user's data has them."""
        return np.asarray(values, np.float64).reshape(len(values), -1) * self._unit + self._offset


def _files(folder: Path) -> list[Path]:
    return [*(folder / f"{name}.npy" for name in ARRAYS), *folder.glob("client_*.npy")]
