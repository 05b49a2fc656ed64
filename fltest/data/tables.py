"""A table as examples: numbers standardised on the training rows, and categories one-hot."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest.data import notices
from fltest.data.catalog import Dataset
from fltest.data.columns import as_folded, as_text, refuse, typed
from fltest.data.hub import tokenized
from fltest.data.rows import from_rows
from fltest.data.source import Loaded, Source
from fltest.data.spellings import MISSING
from fltest.data.spreadsheets import column_named, folded, read_table

FEW_CATEGORIES, MOST_CATEGORIES = 20, 1000


def load_table(source: Source) -> Loaded:
    """Read the source's table, and its test file if it has one."""
    if not source.label_column:
        raise FLTestError(f"{source.dataset} is a table, so name its `label_column`")
    tables = [read_table(source.path(source.dataset), source.label_column, source.dataset_subset)]
    if source.test_dataset:
        tables.append(read_table(source.path(source.test_dataset), source.label_column, is_for_tests=True))
    label = column_named(tables[0], source.label_column)
    site = column_named(tables[0], source.partition_column) if source.partition_column else None
    features = [] if source.input_column else _features(tables[0], source, {label, site})
    columns = _columns(tables, label, features, source)
    labels, chosen = _labels(tables, columns[label], source), [columns[name] for name in features]
    sites = _sites(tables, site) if site else None
    rest = labels, None if sites is None else _in_order(sites), sum(map(len, tables[1:]))
    if source.input_column:
        texts = as_text(_as_written(tables, source.input_column)).tolist()
        shape = Dataset(source.max_tokens, 0, has_images=False, has_text=True)
        facts, arrays = from_rows(source, shape, *rest, lambda trains: tokenized(texts, source))
    else:
        shape = Dataset(sum(_width(column, source) for column in chosen), 0, has_images=False)
        facts, arrays = from_rows(source, shape, *rest, lambda trains: np.hstack(list(_encoded(chosen, trains))))
    notes = [note for table in tables for note in table.attrs.get("notes", ())]
    for column in chosen:
        notes += notices.on_feature(column, labels, is_regression=facts.is_regression)
    for column in (labels, *chosen):
        notes += notices.on_categories(column)
    for column in ([] if facts.is_regression else [labels]) + ([] if sites is None else [sites]) + chosen:
        notes += itertools.islice(notices.on_spellings(_as_written(tables, str(column.name)), column), 3)
    return Loaded(replace(facts, notes=tuple(f"{source.dataset}: {note}" for note in dict.fromkeys(notes))), arrays)


def _features(table: pd.DataFrame, source: Source, others: set[str | None]) -> list[str]:
    """By name, so that the order of a file's columns changes nothing."""
    named = [column_named(table, name) for name in source.feature_columns]
    if source.label_column and column_named(table, source.label_column) in named:
        raise FLTestError(f"feature_columns has the label's column, '{source.label_column}'; remove it")
    if not (features := named or [name for name in table.columns if name not in others]):
        raise FLTestError(f"{source.dataset} has no column left to learn from")
    return sorted(set(features), key=folded)


def _as_written(tables: list[pd.DataFrame], name: str) -> pd.Series:
    return pd.concat([table[column_named(table, name)] for table in tables], ignore_index=True).rename(name)


def _columns(tables: list[pd.DataFrame], label: str, features: list[str], source: Source) -> dict[str, pd.Series]:
    meant = [*(features if source.feature_columns else []), *([label] if source.task == "classification" else [])]
    parts = []
    for table in tables:
        own = {name: column_named(table, name) for name in (label, *features)}
        found = typed(table, list(own.values()), own[label], [column_named(table, name) for name in meant])
        parts.append({name: found[own[name]] for name in own})
    for name in parts[0]:
        if len({part[name].dtype == float for part in parts}) > 1:
            files = f"{source.dataset} and {source.test_dataset}"
            raise FLTestError(f"column '{name}' has numbers in one of {files}, and text in the other")
    return {name: pd.concat([part[name] for part in parts], ignore_index=True).rename(name) for name in parts[0]}


def _labels(tables: list[pd.DataFrame], labels: pd.Series, source: Source) -> pd.Series:
    """Refuse a missing label, and keep apart the codes of classes that are equal as numbers."""
    name = str(labels.name)
    if labels.dtype == float:
        if source.task == "regression" or (source.task is None and labels.nunique() > 2):
            return labels
        written = as_text(_as_written(tables, name))
        if not (pair := notices.merged_numbers(written, labels)):
            return labels
        if source.task is None:
            raise FLTestError(
                f"{source.dataset}: column '{name}' has {pair}, which are one number; spell them alike, "
                "or write `task: classification` if they are different classes"
            )
        return as_folded(written)
    signs = pd.Series(labels.unique()).str.replace("[–—−]", "-", regex=True)
    if signs.str.fullmatch("[-+/±]+").all() and (signs == "+").any():
        return labels.str.replace("[–—−]", "-", regex=True)
    for table in tables:
        own = column_named(table, name)
        if (is_missing := as_folded(as_text(table[own])).isin(MISSING)).any():
            advice = "fill it in or remove the row, or rename it if it is a class"
            refuse(table, own, is_missing, f"which stands for a missing label; {advice}")
    return labels


def _sites(tables: list[pd.DataFrame], name: str) -> pd.Series:
    """A site's name is never read as a number, so `01` and `1` are two sites."""
    parts = []
    for table in tables:
        own = column_named(table, name)
        parts.append(as_folded(as_text(table[own])))
        if (is_missing := parts[-1] == "").any():
            refuse(table, own, is_missing, "so the row belongs to no client; fill it in or remove the row")
    return pd.concat(parts, ignore_index=True).rename(name)


def _in_order(sites: pd.Series) -> pd.Series:
    """Number the sites by their names, with site 10 after site 9."""
    names = sorted(sites.unique(), key=lambda name: (name.zfill(20 * name.isdecimal()), name))
    return sites.map({name: place for place, name in enumerate(names)})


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
