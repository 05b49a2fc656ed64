"""From a label and a site for each row, to targets, clients and the two splits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.data.catalog import Dataset
from fltest.data.classes import may_be_codes, task_is_needed
from fltest.data.source import Arrays, Loaded, Source

TEST_SHARE = 0.2


def from_rows(
    source: Source,
    shape: Dataset,
    labels: pd.Series,
    sites: pd.Series | None,
    tested: int,
    inputs: Callable[[np.ndarray], np.ndarray],
) -> Loaded:
    """The last `tested` rows are the test split; with none, one is drawn. `inputs` is told which rows train."""
    is_regression = _is_regression(source, labels)
    y = labels.to_numpy(np.float32)[:, None] if is_regression else pd.factorize(labels, sort=True)[0]
    owners = np.zeros(len(y), int) if sites is None else pd.factorize(sites, sort=True)[0]
    trains = np.arange(len(y)) < len(y) - tested if tested else _drawn(owners, source.split_seed)
    if trains.all():
        raise FLTestError(f"{source.dataset} has too few rows to draw a test split from")
    if not is_regression and y.max() == 0:
        raise FLTestError(f"{source.dataset}: column '{labels.name}' has one value only, so there is nothing to learn")
    has_site = np.bincount(owners[trains], minlength=owners.max() + 1) > 0
    clients = np.where(has_site, np.cumsum(has_site) - 1, -1)[owners]

    def arrays() -> Arrays:
        whole = {"x": inputs(trains), "y": y, **({} if sites is None else {"client": clients})}
        return {
            f"{key}_{split}": one[rows]
            for key, one in whole.items()
            for split, rows in (("train", trains), ("test", ~trains))
        }

    outputs, count = 1 if is_regression else int(y.max()) + 1, 0 if sites is None else int(has_site.sum())
    return Loaded(replace(shape, num_classes=outputs, is_regression=is_regression, sites=count), arrays)


def _is_regression(source: Source, labels: pd.Series) -> bool:
    column = f"{source.dataset}: column '{labels.name}'"
    if not pd.api.types.is_numeric_dtype(labels):
        if source.task == "regression":
            raise FLTestError(f"{column} has '{labels.iloc[0]}', and regression needs numbers")
        return False
    if source.task or (count := labels.nunique()) <= 2:
        return source.task == "regression"
    if not (labels % 1).any():
        raise task_is_needed(f"{column} has {count:,} different whole numbers")
    if may_be_codes(labels.to_numpy()):
        raise task_is_needed(f"{column} has only {count:,} different numbers in {len(labels):,} rows")
    return True


def _drawn(owners: np.ndarray, seed: int) -> np.ndarray:
    """Which rows train. Every site keeps at least one."""
    order = derive_rng(seed, "test split").permutation(len(owners))
    trains = np.ones(len(owners), bool)
    trains[order[: max(1, round(TEST_SHARE * len(owners)))]] = False
    last = np.zeros(owners.max() + 1, int)
    last[owners[order]] = order
    trains[last] = True
    return trains
