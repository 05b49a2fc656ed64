"""All that decides a prepared dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fltest._base.model import Model
from fltest.data.catalog import IMAGE_SIZE, Dataset

Arrays = dict[str, np.ndarray]  # x_, y_ and perhaps client_, each for train and test


class Source(Model):
    """Paths start at `base_dir`, but for `cache`, which is the root of the named datasets."""

    dataset: str
    base_dir: str = ""
    cache: str = ""
    dataset_subset: str | None = None
    test_dataset: str | None = None
    label_column: str | None = None
    partition_column: str | None = None
    feature_columns: tuple[str, ...] = ()
    input_column: str | None = None
    task: str | None = None
    image_size: int | Literal["native"] = IMAGE_SIZE
    split_seed: int = 0
    hub_model: str | None = None
    tokenizer: str | None = None
    max_tokens: int = 0

    def path(self, name: str) -> Path:
        """Where the user's file or folder of that name lies."""
        return Path(self.base_dir, name.removeprefix("hf:"))


class Loaded(NamedTuple):
    """The facts at once, and the arrays only if they are asked for."""

    facts: Dataset
    arrays: Callable[[], Arrays]
