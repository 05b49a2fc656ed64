"""A dataset as arrays that cells memory-map. Runs once for each dataset."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from fltest._base.errors import FLTestError
from fltest._base.files import write_atomically
from fltest.config.datasets import BUNDLED, BUNDLED_FILE, DATASETS, IMAGE_SIZE, Dataset, channels_first, read_npz


def prepare(name: str, source: Path, folder: Path) -> None:
    """`source` is the torchvision root, or the user's .npz."""
    if name == BUNDLED:
        arrays = read_npz(BUNDLED_FILE)
    else:
        arrays = _from_torchvision(name, DATASETS[name], source) if name in DATASETS else read_npz(source)
    inputs = [arrays["x_train"], arrays["x_test"]]
    is_pixels = all(x.ndim == 4 and x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255 for x in inputs)
    for key, array in arrays.items():
        if key.startswith("x_"):
            # Pixels stay bytes, a quarter of the size, and are normalised when a shard is read.
            array = _resized(array.astype(np.uint8 if is_pixels else np.float32))
        content = io.BytesIO()
        np.save(content, np.ascontiguousarray(array))
        write_atomically(folder / f"{key}.npy", content.getvalue())


def _resized(x: np.ndarray) -> np.ndarray:
    size = (IMAGE_SIZE, IMAGE_SIZE)
    if x.ndim != 4 or x.shape[2:] == size:
        return x
    planes = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in x.reshape(-1, *x.shape[2:])]
    return np.stack([np.asarray(plane) for plane in planes]).reshape(*x.shape[:2], *size)


def _from_torchvision(name: str, dataset: Dataset, root: Path) -> dict[str, np.ndarray]:
    import torchvision

    arrays = {}
    for split in ("train", "test"):
        try:
            loaded = getattr(torchvision.datasets, dataset.torchvision_class)(root, split == "train", download=True)
        except Exception as error:  # torchvision raises many kinds for a failed or damaged download
            folder = root / dataset.folder
            missing = [file for file in dataset.md5 if not (folder / file).exists()] or list(dataset.md5)
            reason = str(error).strip().partition("\n")[0].rstrip(":")
            raise FLTestError(
                f"{name} could not be downloaded or read ({reason}). Put {', '.join(missing)}, unpacked, in {folder}, "
                "or point `dataset_cache_path` at another root"
            ) from error
        arrays[f"x_{split}"] = channels_first(np.asarray(loaded.data))
        arrays[f"y_{split}"] = np.asarray(loaded.targets, np.int64)
    return arrays
