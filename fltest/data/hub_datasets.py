"""A dataset from the Hugging Face hub, or from a folder in its layout."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest._base.model import suggest
from fltest._base.seeds import stable_hash
from fltest.data.catalog import Dataset, channels_first
from fltest.data.columns import as_folded, misreading_of
from fltest.data.hub import first_line, folder_digest, hub_library, tokenized
from fltest.data.images import resized
from fltest.data.rows import from_rows
from fltest.data.source import Loaded, Source


@functools.cache
def _splits(name: str, subset: str | None, folder: Path, version: str) -> Any:
    library = hub_library("datasets")
    library.disable_progress_bars()
    repository, _, revision = name.removeprefix("hf:").partition("@")
    place = {"path": str(folder)} if version else {"path": repository, "revision": revision or None}
    is_saved = (folder / "dataset_dict.json").exists()
    if is_saved and subset:
        raise FLTestError(f"{name} has no subsets; remove `dataset_subset`")
    try:
        if is_saved:
            return library.load_from_disk(folder)
        return library.load_dataset(**place, name=subset, trust_remote_code=False)
    except Exception as error:  # it raises many kinds for a missing, gated or malformed dataset
        if isinstance(error, ValueError) and not is_saved:
            _require_subset(name, subset, place)
        raise FLTestError(f"{name} cannot be fetched or read: {first_line(error)}") from None


def _require_subset(name: str, subset: str | None, place: Mapping[str, Any]) -> None:
    """Raise an error that lists the subsets, if the choice among them is what is wrong."""
    try:
        subsets = hub_library("datasets").get_dataset_config_names(**place)
    except Exception:  # the caller reports why the dataset cannot be read
        return
    if subset not in subsets and (subset or len(subsets) > 1):
        found = f"has no subset '{subset}'" if subset else "has subsets"
        raise FLTestError(f"{name} {found}; set `dataset_subset` to one of {', '.join(subsets)}") from None


def _local_version(source: Source) -> str:
    return folder_digest(folder) if (folder := source.path(source.dataset)).is_dir() else ""


def _splits_of(source: Source) -> Any:
    return _splits(source.dataset, source.dataset_subset, source.path(source.dataset), _local_version(source))


def dataset_version(source: Source) -> str:
    """A folder's digest, or else the library's own name for its copy, which holds the commit."""
    return _local_version(source) or stable_hash(
        [Path(file["filename"]).parts[-4:] for split in _splits_of(source).values() for file in split.cache_files]
    )


def load_hub_dataset(source: Source) -> Loaded:
    """Its `train` split, and its `test` or `validation` split if that has labels."""
    splits = _splits_of(source)
    if "train" not in splits:
        raise FLTestError(f"{source.dataset} has no split 'train', only {', '.join(splits)}")
    features = splits["train"].features
    names = {"input_column": source.input_column, "label_column": source.label_column or "label"}
    for key, name in (
        names | ({"partition_column": source.partition_column} if source.partition_column else {})
    ).items():
        if name not in features:
            found = f"has no column '{name}'" if name else f"needs its `{key}`"
            raise FLTestError(f"{source.dataset} {found}; {suggest(name or '', features)}")
    label = names["label_column"]
    is_class = type(features[label]).__name__ == "ClassLabel"

    def column(rows: Any, name: str | None) -> pd.Series:
        return rows.data.column(name).to_pandas().rename(name)

    def is_labelled(rows: Any) -> bool:
        labels = column(rows, label)
        if labels.isna().any() or (is_class and (labels < 0).any()):
            return False
        # Hidden labels are all −1, also where the column is not declared as classes.
        return not (labels.dtype.kind in "if" and (labels == -1).all() and (column(splits["train"], label) != -1).all())

    if not is_labelled(splits["train"]):
        raise FLTestError(f"{source.dataset}: a training row has no '{label}'")
    tests = [splits[name] for name in ("test", "validation") if name in splits and is_labelled(splits[name])][:1]
    rows = hub_library("datasets").concatenate_datasets([splits["train"], *tests])
    _check_labels(column(rows, label), source)
    if source.partition_column and column(rows, source.partition_column).isna().any():
        raise FLTestError(f"{source.dataset}: a row has no '{source.partition_column}', so it belongs to no client")
    shape, inputs = _inputs(rows.select_columns([source.input_column]), source)
    return from_rows(
        source.model_copy(update={"task": source.task or "classification"}) if is_class else source,
        shape,
        column(rows, label),
        column(rows, source.partition_column) if source.partition_column else None,
        sum(map(len, tests)),
        lambda trains: inputs(),
    )


def _check_labels(labels: pd.Series, source: Source) -> None:
    """Texts are classes, unless they look like measurements or dates and `task` does not say otherwise."""
    column = f"{source.dataset}: column '{labels.name}'"
    if not pd.api.types.is_scalar(labels.iloc[0]):
        raise FLTestError(f"{column} has several values in a row, and a label must be one")
    if source.task or not isinstance(labels.iloc[0], str):
        return
    if found := misreading_of(as_folded(labels)):
        advice = "store plain numbers, or write `task: classification` if its values are classes"
        raise FLTestError(f"{column} has '{found.texts[0][:40]}', which is {found.what}; {advice}")
    amounts = pd.to_numeric(pd.Series(labels.unique()), errors="coerce")
    if len(amounts) > 2 and amounts.notna().all() and (amounts % 1).any():
        raise FLTestError(f"{column} has numbers as text; store them as numbers, or write `task: classification`")


def _inputs(rows: Any, source: Source) -> tuple[Dataset, Any]:
    name = source.input_column
    first = rows[0][name]
    if isinstance(first, str):
        shape = Dataset(source.max_tokens, 0, has_images=False, has_text=True)
        return shape, lambda: tokenized([text or "" for text in rows[name][:]], source)
    if hasattr(first, "convert"):  # an image
        mode = "L" if first.mode in ("1", "L") else "RGB"

        def images() -> np.ndarray:
            each = [
                resized(channels_first(np.asarray(row[name].convert(mode))[None]), source.image_size) for row in rows
            ]
            if len({one.shape for one in each}) > 1:
                raise FLTestError(f"{source.dataset}: its images differ in size, so give `image_size` a number")
            return np.concatenate(each)

        return Dataset(len(mode), 0), images
    if not isinstance(first, list) or np.asarray(first).dtype.kind not in "biuf":
        raise FLTestError(f"{source.dataset}: column '{name}' must hold texts, images or lists of numbers")
    return Dataset(len(first), 0, has_images=False), lambda: np.asarray(rows[name][:])
