"""A user's arrays in an .npz."""

from pathlib import Path

import numpy as np

from fltest._base.errors import FLTestError
from fltest.data.catalog import ARRAYS, Dataset, channels_first
from fltest.data.classes import FEW_CLASSES, may_be_codes, task_is_needed
from fltest.data.source import Arrays, Loaded, Source

MANY_CLASSES = 100_000
SITES = ("client_train", "client_test")


def load_npz(file: Path, source: Source) -> Loaded:
    """Checked: inputs as N×C×H×W if they are images, classes as int64, and targets as N×k."""
    arrays, unused = _read(file)
    is_regression = _is_regression(arrays["y_train"], source, file.name)
    for split in ("train", "test"):
        arrays[f"x_{split}"] = _inputs(arrays[f"x_{split}"], f"{file.name}: x_{split}", source)
        arrays[f"y_{split}"] = (_targets if is_regression else _classes)(arrays, split, file.name)
    x, y = arrays["x_train"], arrays["y_train"]
    for kind in "xy":
        if arrays[f"{kind}_train"].shape[1:] != arrays[f"{kind}_test"].shape[1:]:
            raise FLTestError(f"{file.name}: the rows of {kind}_train and {kind}_test differ in shape")
    notes = [f"nothing reads its {', '.join(unused)}"] if unused else []
    if not is_regression:
        if source.task is None:
            _require_plain_classes(y, file.name)
        notes += _number_classes(arrays)
    outputs = y.shape[1] if is_regression else int(max(arrays["y_train"].max(), arrays["y_test"].max())) + 1
    facts = Dataset(
        x.shape[1],
        outputs,
        has_images=x.ndim == 4,
        is_regression=is_regression,
        sites=_number_sites(arrays, file.name),
        notes=tuple(f"{file.name}: {note}" for note in notes),
    )
    return Loaded(facts, lambda: arrays)


def _read(file: Path) -> tuple[Arrays, list[str]]:
    try:
        with np.load(file, allow_pickle=False) as archive:
            if missing := [name for name in ARRAYS if name not in archive]:
                raise FLTestError(f"{file.name} lacks {', '.join(missing)}")
            arrays = {name: archive[name] for name in (*ARRAYS, *SITES) if name in archive}
            return arrays, [name for name in archive if name not in arrays]
    except FLTestError:
        raise
    except (ValueError, TypeError):
        raise FLTestError(f"{file.name} is not a whole .npz of plain arrays (pickles are never loaded)") from None
    except MemoryError as error:
        raise FLTestError(f"{file.name} is damaged, or too large for this machine: {error}") from None
    except Exception as error:  # zipfile, each of its codecs and NumPy's header parser raise their own
        raise FLTestError(f"{file.name} is damaged or cannot be read: {error}") from None


def are_pixels(x: np.ndarray) -> bool:
    """Whether these are images of bytes."""
    return bool(x.ndim in (3, 4) and x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255)


def _inputs(x: np.ndarray, name: str, source: Source) -> np.ndarray:
    if x.dtype.kind not in "biuf" or x.ndim < 2 or not x.size or not np.isfinite(x).all():
        raise FLTestError(f"{name} must hold finite numbers, as images or flat features")
    return x if source.image_size == "native" and not are_pixels(x) else channels_first(x)


def _has_fractions(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool(np.any(y[np.isfinite(y)] % 1))


def _is_regression(y: np.ndarray, source: Source, name: str) -> bool:
    if source.task or not _has_fractions(y):
        return source.task == "regression"
    if y.shape[1:] in ((), (1,)) and may_be_codes(y):
        raise task_is_needed(f"{name}: y_train has only {len(np.unique(y)):,} different numbers in {y.size:,} rows")
    return True


def _targets(arrays: Arrays, split: str, name: str) -> np.ndarray:
    y, rows = arrays[f"y_{split}"], len(arrays[f"x_{split}"])
    if y.dtype.kind not in "biuf" or y.shape[:1] != (rows,) or not y.size or not np.isfinite(y).all():
        raise FLTestError(f"{name}: y_{split} must hold finite targets for each row of x_{split}")
    return y.reshape(rows, -1).astype(np.float32)


def _classes(arrays: Arrays, split: str, name: str) -> np.ndarray:
    y = arrays[f"y_{split}"]
    is_valid = y.dtype.kind in "biuf" and y.size == len(arrays[f"x_{split}"]) and np.all(np.isfinite(y) & (y >= 0))
    if not is_valid or (_has_fractions(y) and not _has_decimal_codes(arrays["y_train"])):
        raise FLTestError(
            f"{name}: y_{split} must hold one class (0, 1, 2…) for each row of x_{split}, unless `task: regression`"
        )
    if y.max() >= max(MANY_CLASSES, arrays["y_train"].size):
        raise FLTestError(
            f"{name}: y_{split} has the label {y.max():,.0f} in row {y.argmax()}, which would make more "
            "classes than there are examples; number the classes 0, 1, 2…, or write `task: regression`"
        )
    # In one type, so that a code is the same in both splits.
    return y.astype(np.float32 if _has_fractions(arrays["y_train"]) else np.int64).ravel()


def _has_decimal_codes(y: np.ndarray) -> bool:
    return _has_fractions(y) and 2 * len(np.unique(y)) <= y.size


def _require_plain_classes(y: np.ndarray, name: str) -> None:
    """Many classes are credible only if nearly all occur, several times. Codes with wide gaps must repeat too."""
    found, span = len(np.unique(y)), int(y.max()) + 1
    are_rare = len(y) < 3 * found
    if (found < 0.9 * span or are_rare) if found > FEW_CLASSES else (2 * found < span and are_rare):
        raise task_is_needed(f"{name}: y_train has {found} different whole numbers up to {span - 1} in {len(y):,} rows")


def _number_classes(arrays: Arrays) -> list[str]:
    """Replace sparse or decimal codes by 0, 1, 2…, and return the notices. Classes with few gaps keep their numbers."""
    codes = np.union1d(arrays["y_train"], arrays["y_test"])
    if not _has_fractions(codes) and 2 * len(codes) >= codes[-1] + 1:
        empty = np.setdiff1d(np.arange(codes[-1] + 1), codes)
        return [f"classes count from 0, and no row has class {_listed(empty)}"] if len(empty) else []
    for key in ("y_train", "y_test"):
        arrays[key] = np.searchsorted(codes, arrays[key]).astype(np.int64)
    return [f"the labels {_listed(codes)} become the classes {_listed(np.arange(len(codes)))}"]


def _listed(numbers: np.ndarray) -> str:
    return ", ".join(map(str, numbers[:5])) + "…" * (len(numbers) > 5)


def _number_sites(arrays: Arrays, name: str) -> int:
    """Replaces each row's site by its place among those of the training split, or by −1."""
    for key in SITES:
        if key in arrays and arrays[key].shape != (len(arrays[key.replace("client", "x")]),):
            raise FLTestError(f"{name}: {key} must name one client for each row of {key.replace('client', 'x')}")
    if "client_train" not in arrays:
        arrays.pop("client_test", None)
        return 0
    sites, arrays["client_train"] = np.unique(arrays["client_train"], return_inverse=True)
    if "client_test" in arrays:
        places = {site: place for place, site in enumerate(sites.tolist())}
        arrays["client_test"] = np.array([places.get(site, -1) for site in arrays["client_test"].tolist()])
    return len(sites)
