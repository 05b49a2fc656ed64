"""A user's arrays in an .npz."""

from pathlib import Path

import numpy as np

from fltest._base.errors import FLTestError
from fltest.data.catalog import ARRAYS, Dataset, channels_first
from fltest.data.source import Arrays, Loaded, Source

MANY_CLASSES = 100_000
FEW_CLASSES = 20
SITES = ("client_train", "client_test")


def load_npz(file: Path, source: Source) -> Loaded:
    """Checked: inputs as N×C×H×W if they are images, classes as int64, and targets as N×k."""
    arrays, unused = _read(file)
    is_regression = source.task == "regression" or (source.task is None and _has_fractions(arrays["y_train"]))
    for split in ("train", "test"):
        arrays[f"x_{split}"] = _inputs(arrays[f"x_{split}"], f"{file.name}: x_{split}", source)
        arrays[f"y_{split}"] = (_targets if is_regression else _classes)(arrays, split, file.name)
    x, y = arrays["x_train"], arrays["y_train"]
    for kind in "xy":
        if arrays[f"{kind}_train"].shape[1:] != arrays[f"{kind}_test"].shape[1:]:
            raise FLTestError(f"{file.name}: the rows of {kind}_train and {kind}_test differ in shape")
    outputs = y.shape[1] if is_regression else int(max(y.max(), arrays["y_test"].max())) + 1
    if not is_regression and source.task is None:
        _require_plain_classes(y, outputs, file.name)
    facts = Dataset(
        x.shape[1],
        outputs,
        has_images=x.ndim == 4,
        is_regression=is_regression,
        sites=_number_sites(arrays, file.name),
        notes=(f"{file.name}: nothing reads its {', '.join(unused)}",) if unused else (),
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


def _targets(arrays: Arrays, split: str, name: str) -> np.ndarray:
    y, rows = arrays[f"y_{split}"], len(arrays[f"x_{split}"])
    if y.dtype.kind not in "biuf" or y.shape[:1] != (rows,) or not y.size or not np.isfinite(y).all():
        raise FLTestError(f"{name}: y_{split} must hold finite targets for each row of x_{split}")
    return y.reshape(rows, -1).astype(np.float32)


def _classes(arrays: Arrays, split: str, name: str) -> np.ndarray:
    y = arrays[f"y_{split}"]
    if y.dtype.kind not in "biuf" or y.size != len(arrays[f"x_{split}"]) or not np.all((y >= 0) & (y % 1 == 0)):
        raise FLTestError(
            f"{name}: y_{split} must hold one class (0, 1, 2…) for each row of x_{split}, unless `task: regression`"
        )
    if y.max() >= max(MANY_CLASSES, arrays["y_train"].size):
        raise FLTestError(
            f"{name}: y_{split} has the label {y.max():,.0f} in row {y.argmax()}, which would make more "
            "classes than there are examples; number the classes 0, 1, 2…, or write `task: regression`"
        )
    return y.astype(np.int64).ravel()


def _require_plain_classes(y: np.ndarray, classes: int, name: str) -> None:
    """Many classes are credible only if nearly all of them occur, and several times."""
    found = len(np.unique(y))
    if found > FEW_CLASSES and (found < 0.9 * classes or len(y) < 3 * found):
        raise FLTestError(
            f"{name}: y_train has {found} different whole numbers up to {classes - 1} in {len(y):,} rows, which may be "
            "amounts or classes; write `task: regression` or `task: classification`"
        )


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
