"""Starting a cell's process: forked from a warm one, or in a new interpreter."""

import importlib.machinery
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import subprocess
import sys
import threading
from pathlib import Path

from fltest.cell.run import OS_ERROR_BASE, run_forked
from fltest.cell.sandbox import ENVIRONMENT, PRELOAD
from fltest.config.job import Job
from fltest.config.spec import RunSpec, engine_of
from fltest.pipeline.interpreter import cell_command
from fltest.records.cells import LOG_FILE, SPEC_FILE

# A repeat gets another hash seed, so that a result that depends on the order of a set shows.
FIRST_HASH_SEED, REPEAT_HASH_SEED = "1", "2"
# Starting a process polls every other, and of two threads that read one exit status, the second gets 255.
_CHILDREN = threading.Lock()


def _worth_preloading(spec: RunSpec) -> list[str]:
    modules = list(engine_of(spec).preload(spec))
    if spec.hunt:
        modules.append("fltest.hunt.run")
    if any(attack.name == "dlg" for attack in spec.attacks):
        modules.append("torch._dynamo")  # for L-BFGS
    return [*modules, "torchvision"] if spec.model_name == "ResNet18" else modules


class Launcher:
    """Starts cells, which stop when it does."""

    def __init__(self) -> None:
        self._is_warm = False
        # Every cell holds the reading end, and stops when the writing end closes, however this process ends.
        self._lifeline, self._hold = multiprocessing.Pipe(duplex=False)

    def warm_up(self, specs: list[RunSpec]) -> None:
        """Start the standard library's fork server, with what these cells would import."""
        if not specs:
            return
        modules = sorted({module for spec in specs for module in _worth_preloading(spec)})
        os.environ.update(
            ENVIRONMENT, PYTHONHASHSEED=FIRST_HASH_SEED, PYTHONSAFEPATH="1", **{PRELOAD: " ".join(modules)}
        )
        # multiprocessing runs the main script again in each child, unless it looks like `python -m package`.
        sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("snakemake.__main__", None)
        multiprocessing.set_forkserver_preload(["fltest.cell.warm"])
        multiprocessing.forkserver.ensure_running()
        self._is_warm = True

    def stop_all(self) -> None:
        """Tell every running cell to stop."""
        self._hold.close()

    def run(self, folder: Path) -> int:
        """Run the cell whose spec.json is in the folder, and return its exit status."""
        job = Job.model_validate_json((folder / SPEC_FILE).read_bytes())
        if self._is_warm and not job.repeat and not job.spec.python:
            return self._run_forked(folder)
        seed = REPEAT_HASH_SEED if job.repeat else FIRST_HASH_SEED
        with (folder / LOG_FILE).open("wb") as log:
            return subprocess.call(
                [*cell_command(job.spec), "--lifeline", folder],
                stdin=self._lifeline.fileno(),
                stdout=log,
                stderr=log,
                env={**os.environ, **ENVIRONMENT, "PYTHONHASHSEED": seed},
            )

    def _run_forked(self, folder: Path) -> int:
        process = multiprocessing.get_context("forkserver").Process(target=run_forked, args=(folder, self._lifeline))
        with _CHILDREN:
            process.start()
        multiprocessing.connection.wait([process.sentinel])
        with _CHILDREN:
            process.join()
            status = process.exitcode
            process.close()
        return 1 if status is None else status


def describe_status(status: int, folder: Path) -> str:
    """What a cell's exit status says, for when it could write no record."""
    if OS_ERROR_BASE < status < 255:
        return f"cannot write in {folder} or in the temporary folder: {os.strerror(status - OS_ERROR_BASE)}"
    return f"the cell's process ended with status {status}"
