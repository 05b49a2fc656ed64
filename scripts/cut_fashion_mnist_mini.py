"""Cut the bundled dataset from Fashion-MNIST: the first 600 and 100 images of each class.

Usage: python scripts/cut_fashion_mnist_mini.py FOLDER
FOLDER holds the four .gz files; `dpkg -L dataset-fashion-mnist` shows where Debian puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

TARGET = Path(__file__).parents[1] / "fltest" / "bundled" / "fashion_mnist_mini.npz"


def read_idx(file: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)


def main(folder: Path) -> None:
    arrays = {}
    for split, prefix, per_class in (("train", "train", 600), ("test", "t10k", 100)):
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays[f"x_{split}"], arrays[f"y_{split}"] = images[chosen], labels[chosen]
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
