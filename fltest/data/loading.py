"""Which reader a dataset needs, its facts, and the name of its prepared folder. pandas is imported only for a table."""

import hashlib
import re
from pathlib import Path

from fltest._base.errors import FLTestError
from fltest._base.seeds import stable_hash
from fltest.data.catalog import BUNDLED, BUNDLED_FILE, DATASETS, OTHER_SPREADSHEETS, TABLES, Dataset, is_hub
from fltest.data.hub import revision_of
from fltest.data.npz import load_npz
from fltest.data.source import Loaded, Source

_DESCRIBED: dict[tuple[Source, tuple[int, ...]], Dataset] = {}


def is_table(name: str) -> bool:
    """Whether the dataset is one."""
    return name.lower().endswith(TABLES)


def _files(source: Source) -> list[Path]:
    """Those that the user has named, unless the dataset is in the hub's layout."""
    if source.dataset == BUNDLED:
        return [BUNDLED_FILE]
    if is_hub(source.dataset) or source.path(source.dataset).is_dir():
        return []
    names = [source.dataset, *filter(None, [source.test_dataset])]
    if missing := [name for name in names if not source.path(name).is_file()]:
        raise FLTestError(f"{missing[0]} does not exist (paths are relative to the config)")
    if others := [name for name in names if name.lower().endswith(OTHER_SPREADSHEETS)]:
        raise FLTestError(f"{others[0]} is in a format that FLTest does not read; save it as .xlsx or as 'CSV UTF-8'")
    return list(map(source.path, names))


def load(source: Source) -> Loaded:
    """Any dataset but torchvision's."""
    if not (files := _files(source)):
        from fltest.data.hub_datasets import load_hub_dataset

        return load_hub_dataset(source)
    if is_table(source.dataset):
        from fltest.data.tables import load_table

        return load_table(source)
    return load_npz(files[0], source)


def describe(source: Source) -> Dataset:
    """A user's file is read once for each version of it."""
    if source.dataset in DATASETS:
        return DATASETS[source.dataset]
    times = tuple(file.stat().st_mtime_ns for file in _files(source))
    if (source, times) not in _DESCRIBED:
        facts = _DESCRIBED[source, times] = load(source).facts
        if facts.is_regression:  # a spec states what was inferred
            _DESCRIBED[source.model_copy(update={"task": "regression"}), times] = facts
    return _DESCRIBED[source, times]


def _md5(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def data_key(source: Source) -> str:
    """Names the folder of prepared arrays, by the sources' content, what is asked of them, and this package's code."""
    known = DATASETS.get(source.dataset)
    if known and known.md5:
        files = {Path(source.cache, known.folder, name): published for name, published in known.md5.items()}
        sums = [_md5(file) if file.is_file() else published for file, published in files.items()]
    elif not (sums := list(map(_md5, _files(source)))):
        from fltest.data.hub_datasets import dataset_version

        sums = [dataset_version(source)]
    sums += [revision_of(name, source) for name in (source.hub_model, source.tokenizer) if name]
    asked = source.model_dump(mode="json", exclude={"dataset", "base_dir", "cache"})
    code = list(map(_md5, sorted(Path(__file__).parent.glob("[!.]*.py"))))
    slug = re.sub(r"\W", "_", Path(source.dataset).stem, flags=re.ASCII)[:40]
    return f"{slug}-{stable_hash([sums, asked, code])[:12]}"
