"""What is known of each dataset without loading it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fltest._base.model import Model

IMAGE_SIZE = 32
HUB_NAME = r"^hf:.*/.+$"
TABLES = (".csv", ".tsv", ".parquet", ".xlsx")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")  # known only to say how to save them
_SUFFIXES = "|".join(f"{suffix[1:]}|{suffix[1:].upper()}" for suffix in (*TABLES, *OTHER_SPREADSHEETS))
DATA_PATH = rf"^(.+\.(npz|{_SUFFIXES})|.*/.*)$"  # with a slash, it is a folder or on the hub
MODEL_FOLDER = "model"  # of a hub model, beside the arrays
PADDING_FILE = "fltest_padding.json"  # in that folder: a `Padding`
ARRAYS = ("x_train", "y_train", "x_test", "y_test")
BUNDLED = "fashion_mnist_mini"
BUNDLED_FILE = Path(__file__).parents[1] / "bundled" / f"{BUNDLED}.npz"


@dataclass(frozen=True)
class Dataset:
    """A dataset's shape, and where its files lie."""

    channels: int  # for flat features, their number
    num_classes: int
    has_images: bool = True
    has_text: bool = False
    is_regression: bool = False  # then `num_classes` counts the targets
    sites: int = 0  # the values that its natural partition has
    notes: tuple[str, ...] = ()
    torchvision_class: str = ""
    folder: str = ""
    # Published sums stand in for files not yet downloaded, so that a download changes no fingerprint.
    md5: dict[str, str] = field(default_factory=dict)


class Padding(Model):
    """How the rows of token ids are padded."""

    token: int
    is_at_end: bool  # then the same token inside a text is part of the text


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


# Each is read from the folder of its name under dataset_cache_path, if that is there, and else from the hub.
HUB_DATASETS = {
    "ag_news": {"dataset": "hf:fancyzhx/ag_news", "input_column": "text", "label_column": "label"},
    "femnist": {
        "dataset": "hf:flwrlabs/femnist",
        "input_column": "image",
        "label_column": "character",
        "partition_column": "writer_id",
    },
}


def is_hub(name: str) -> bool:
    """Whether a dataset, a model or a tokenizer is named as `hf:org/name` or `hf:./folder`."""
    return re.match(HUB_NAME, name) is not None


def channels_first(x: np.ndarray) -> np.ndarray:
    """Images as N×C×H×W; flat features as they are."""
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 and x.shape[3] <= x.shape[1] else x
