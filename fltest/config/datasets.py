"""What is known of each dataset without loading it."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fltest._base.errors import FLTestError

IMAGE_SIZE = 32
MANY_CLASSES = 100_000
ARRAYS = ("x_train", "y_train", "x_test", "y_test")
BUNDLED = "fashion_mnist_mini"
BUNDLED_FILE = Path(__file__).parents[1] / "bundled" / f"{BUNDLED}.npz"


@dataclass(frozen=True)
class Dataset:
    """A dataset's shape, and where its files lie."""

    channels: int  # for flat features, their number
    num_classes: int
    has_images: bool = True
    torchvision_class: str = ""
    folder: str = ""
    # Published sums stand in for files not yet downloaded, so that a download changes no fingerprint.
    md5: dict[str, str] = field(default_factory=dict)


def _idx_files(*sums: str) -> dict[str, str]:
    names = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return dict(zip(names, sums, strict=True))


DATASETS = {
    "mnist": Dataset(
        1,
        10,
        torchvision_class="MNIST",
        folder="MNIST/raw",
        md5=_idx_files(
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion_mnist": Dataset(
        1,
        10,
        torchvision_class="FashionMNIST",
        folder="FashionMNIST/raw",
        md5=_idx_files(
            "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "9018921c3c673c538a1fc5bad174d6f9",
            "8181f5470baa50b63fa0f6fddb340f0a",
            "15d484375f8d13e6eb1aabb0c3f46965",
        ),
    ),
    "cifar10": Dataset(
        3,
        10,
        torchvision_class="CIFAR10",
        folder="cifar-10-batches-py",
        md5={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
            "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
        },
    ),
    "cifar100": Dataset(
        3,
        100,
        torchvision_class="CIFAR100",
        folder="cifar-100-python",
        md5={
            "train": "16019d7e3df5f24257cddd939b257f8d",
            "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
            "meta": "7973b15100ade9c7d40fb424638fde48",
        },
    ),
    BUNDLED: Dataset(1, 10),
}


def describe_dataset(name: str, base_dir: str) -> Dataset:
    """A built-in dataset's facts, or those of a user's file."""
    if name in DATASETS:
        return DATASETS[name]
    file = Path(base_dir, name)
    if not file.is_file():
        raise FLTestError(f"{name} does not exist (paths are relative to the config)")
    return _describe_file(file, file.stat().st_mtime_ns)


@functools.cache
def _describe_file(file: Path, version: int) -> Dataset:
    arrays = read_npz(file)
    x = arrays["x_train"]
    num_classes = int(max(arrays["y_train"].max(), arrays["y_test"].max())) + 1
    return Dataset(x.shape[1], num_classes, has_images=x.ndim == 4)


def read_npz(file: Path) -> dict[str, np.ndarray]:
    """A user's arrays, checked: inputs as N×C×H×W or N×features, labels as int64."""
    try:
        with np.load(file, allow_pickle=False) as archive:
            if missing := [name for name in ARRAYS if name not in archive]:
                raise FLTestError(f"{file.name} lacks {', '.join(missing)}")
            arrays = {name: archive[name] for name in ARRAYS}
    except FLTestError:
        raise
    except (ValueError, TypeError):
        raise FLTestError(f"{file.name} is not a whole .npz of plain arrays (pickles are never loaded)") from None
    except MemoryError as error:
        raise FLTestError(f"{file.name} is damaged, or too large for this machine: {error}") from None
    except Exception as error:  # zipfile, each of its codecs and NumPy's header parser raise their own
        raise FLTestError(f"{file.name} is damaged or cannot be read: {error}") from None
    for split in ("train", "test"):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or not x.size or not np.isfinite(x).all():
            raise FLTestError(f"{file.name}: x_{split} must hold finite numbers, as images or flat features")
        if y.dtype.kind not in "biuf" or y.size != len(x) or not np.all((y >= 0) & (y % 1 == 0)):
            raise FLTestError(f"{file.name}: y_{split} must hold one class (0, 1, 2…) for each row of x_{split}")
        if y.max() >= max(MANY_CLASSES, arrays["y_train"].size):
            raise FLTestError(
                f"{file.name}: y_{split} has the label {y.max():,.0f} in row {y.argmax()}, which would make more "
                "classes than there are examples; number the classes 0, 1, 2…"
            )
        arrays[f"x_{split}"], arrays[f"y_{split}"] = channels_first(x), y.astype(np.int64).ravel()
    if arrays["x_train"].shape[1:] != arrays["x_test"].shape[1:]:
        raise FLTestError(f"{file.name}: the rows of x_train and x_test differ in shape")
    return arrays


def channels_first(x: np.ndarray) -> np.ndarray:
    """Images as N×C×H×W; flat features as they are."""
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 and x.shape[3] <= x.shape[1] else x
