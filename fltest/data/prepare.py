"""A dataset as arrays that cells memory-map. Runs once for each dataset."""

import io
import shutil
from pathlib import Path

import numpy as np

from fltest._base.errors import FLTestError
from fltest._base.files import write_atomically
from fltest.data.catalog import BUNDLED, DATASETS, MODEL_FOLDER, PADDING_FILE, Dataset, channels_first
from fltest.data.hub import folder_of, padding_of
from fltest.data.images import resized
from fltest.data.loading import load
from fltest.data.npz import are_pixels
from fltest.data.source import Source


def prepare(source: Source, folder: Path) -> None:
    """A hub model is copied beside the arrays, so that cells need no network and no cache."""
    name = source.dataset
    if name in DATASETS and name != BUNDLED:
        facts, arrays = DATASETS[name], _from_torchvision(name, DATASETS[name], Path(source.cache))
    else:
        loaded = load(source)
        facts, arrays = loaded.facts, loaded.arrays()
    is_pixels = facts.has_images and are_pixels(arrays["x_train"]) and are_pixels(arrays["x_test"])
    for key, array in arrays.items():
        if key.startswith("x_") and facts.has_images:
            # Pixels stay bytes, a quarter of the size, and are normalised when a shard is read.
            array = resized(array.astype(np.uint8 if is_pixels else np.float32), source.image_size)
        elif key.startswith("x_"):
            array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32, copy=False)
        content = io.BytesIO()
        np.save(content, np.ascontiguousarray(array))
        write_atomically(folder / f"{key}.npy", content.getvalue())
    if source.hub_model:
        origin = folder_of(source.hub_model, source, with_weights=True)
        shutil.copytree(origin, folder / MODEL_FOLDER, copy_function=shutil.copyfile, dirs_exist_ok=True)
        if not facts.has_images and (padding := padding_of(source, has_text=facts.has_text)):
            write_atomically(folder / MODEL_FOLDER / PADDING_FILE, padding.model_dump_json().encode())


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
