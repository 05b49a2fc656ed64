"""What a cell on APPFL, pfl and fluke costs beside the reference's: alone, and with a whole command's start."""

import contextlib
import sys
import tempfile
from pathlib import Path

from harness import machine, timed, write_config

import fltest

CELLS = 120
KEYS = {
    "dataset": "fashion_mnist_mini",
    "dataset_partitions": 3,
    "model_name": "MLP",
    "num_clients": 3,
    "num_rounds": 3,
}


def cost(framework: str) -> tuple[float, float]:
    config = write_config(Path(), framework, **KEYS, seed=list(range(CELLS)), runs=[framework])
    whole = timed(Path(), "fltest", "run", config).seconds
    return sum(run.duration_seconds for run in fltest.read_report(f"reports/{framework}_run.json").runs), whole


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        timed(Path(), "fltest", "run", write_config(Path(), "data", **KEYS))
        costs = {name: cost(name) for name in ("reference", "appfl", "pfl", "fluke")}
    own, start = costs.pop("reference")
    print(f"reference: {own / CELLS:.2f} s for a cell, {start:.0f} s for {CELLS}")
    for name, (cells, whole) in costs.items():
        print(f"{name}: {cells / own:.2f} for a cell, {whole / start:.2f} for the command")
    sys.exit(max(cells for cells, _ in costs.values()) > 1.5 * own)
