"""Whether preparing a table is linear in its size: a million rows against a quarter of them, each in a new process."""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from harness import machine

from fltest.data.prepare import prepare
from fltest.data.source import Source


def write(rows: int, file: Path) -> None:
    rng = np.random.default_rng(0)
    columns = {f"x{place}": rng.normal(size=rows).round(4) for place in range(8)}
    columns |= {"kind": rng.choice(list("abcde"), rows), "site": rng.integers(0, 100, rows)}
    pd.DataFrame(columns | {"label": rng.choice(["yes", "no"], rows)}).to_csv(file, sep=";", decimal=",", index=False)


def measure(file: Path) -> tuple[float, float]:
    """Seconds, and the MB that the peak lies above the imports'."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    prepare(Source(dataset=str(file), label_column="label", partition_column="site"), file.parent)
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    print(machine())
    figures = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for rows in (250_000, 1_000_000):
            pool.submit(write, rows, file := Path(folder, "table.csv")).result()
            figures.append(pool.submit(measure, file).result())
            print(f"{rows:,} rows, {file.stat().st_size / 2**20:.0f} MB:", "{:.1f} s, {:.0f} MB".format(*figures[-1]))
    ratios = np.divide(figures[1], figures[0])
    print("four times the rows: {:.1f} times the time, {:.1f} times the memory".format(*ratios))
    sys.exit(bool(ratios.max() > 5))
