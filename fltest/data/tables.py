"""A table as examples: numbers standardised on the training rows, and categories one-hot."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest.data.catalog import Dataset
from fltest.data.columns import MISSING, likely_slips, refuse, typed
from fltest.data.hub import tokenized
from fltest.data.rows import from_rows
from fltest.data.source import Loaded, Source
from fltest.data.spreadsheets import column_named, folded, read_table

FEW_CATEGORIES, MOST_CATEGORIES = 20, 1000


def load_table(source: Source) -> Loaded:
    """With its test file, if it has one."""
    if not source.label_column:
        raise FLTestError(f"{source.dataset} is a table, so name its `label_column`")
    files = [source.dataset, *filter(None, [source.test_dataset])]
    tables = [read_table(source.path(name), source.label_column) for name in files]
    label = column_named(tables[0], source.label_column)
    site = column_named(tables[0], source.partition_column) if source.partition_column else None
    features = [] if source.input_column else _features(tables[0], source, {label, site})
    parts = [_columns(table, label, site, features) for table in tables]
    for name in parts[0]:
        if len({part[name].dtype == float for part in parts}) > 1:
            raise FLTestError(f"column '{name}' has numbers in one of {' and '.join(files)}, and text in the other")
    columns = {name: pd.concat([part[name] for part in parts], ignore_index=True).rename(name) for name in parts[0]}
    rest = columns[label], columns[site] if site else None, sum(map(len, tables[1:]))
    slips = (slip for column in columns.values() if column.dtype != float for slip in likely_slips(column))
    notes = tuple(f"{source.dataset}: {slip}" for slip in itertools.islice(slips, 5))
    if source.input_column:
        texts = [text for table in tables for text in table[column_named(table, source.input_column)].astype(str)]
        shape = Dataset(source.max_tokens, 0, has_images=False, has_text=True, notes=notes)
        return from_rows(source, shape, *rest, lambda trains: tokenized(texts, source))
    chosen = [columns[name] for name in features]
    shape = Dataset(sum(_width(column, source) for column in chosen), 0, has_images=False, notes=notes)
    return from_rows(source, shape, *rest, lambda trains: np.hstack(list(_encoded(chosen, trains))))


def _features(table: pd.DataFrame, source: Source, others: set[str | None]) -> list[str]:
    """By name, so that the order of a file's columns changes nothing."""
    named = [column_named(table, name) for name in source.feature_columns]
    if source.label_column and column_named(table, source.label_column) in named:
        raise FLTestError(f"feature_columns has the label's column, '{source.label_column}'; remove it")
    if not (features := named or [name for name in table.columns if name not in others]):
        raise FLTestError(f"{source.dataset} has no column left to learn from")
    return sorted(set(features), key=folded)


def _columns(table: pd.DataFrame, label: str, site: str | None, features: list[str]) -> dict[str, pd.Series]:
    own = {name: column_named(table, name) for name in (label, *features)}
    found = typed(table, list(own.values()))
    columns = {name: found[own[name]] for name in own}
    if columns[label].dtype != float and (is_missing := columns[label].isin(MISSING)).any():
        refuse(table, own[label], is_missing, "which stands for a missing label; fill it in or remove the row")
    if site and site not in columns:
        names = table[column_named(table, site)]
        if (is_missing := names.isna() | (names == "")).any():
            refuse(table, str(names.name), is_missing, "so the row belongs to no client; fill it in or remove the row")
        names = names.astype(str)
        # Padded, so that site 10 comes after site 9.
        columns[site] = names.map({name: folded(name).zfill(20 * name.isdecimal()) for name in names.unique()})
    return columns


def _width(column: pd.Series, source: Source) -> int:
    count = 1 if column.dtype == float else column.nunique()
    if count > MOST_CATEGORIES or count > max(FEW_CATEGORIES, len(column) / 2):
        raise FLTestError(
            f"{source.dataset}: column '{column.name}' has {count:,} different texts, such as '{column.iloc[0][:40]}', "
            "which are no categories; leave it out with `feature_columns`, or make it the `input_column`"
        )
    return count


def _encoded(columns: list[pd.Series], trains: np.ndarray) -> Iterator[np.ndarray]:
    for column in columns:
        if column.dtype == float:
            values = column.to_numpy()
            yield ((values - values[trains].mean()) / (values[trains].std() or 1)).astype(np.float32)[:, None]
        else:
            codes, categories = pd.factorize(column, sort=True)
            yield np.eye(len(categories), dtype=np.float32)[codes]
