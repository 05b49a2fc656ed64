"""Starting a cell's process: forked from a warm one, or in a new interpreter."""

import multiprocessing
import os
import socket
import subprocess
from collections import defaultdict
from pathlib import Path

from fltest.apps.preloading import uses_torch
from fltest.cell.environment import model_packages
from fltest.cell.run import FAILED, OS_ERROR_BASE
from fltest.cell.sandbox import ENVIRONMENT, INPUT_VARIABLE
from fltest.config.apps import app_files
from fltest.config.job import Job
from fltest.config.spec import RunSpec, app_of, engine_of
from fltest.pipeline.interpreter import cell_command, has_this_fltest, interpreter_of
from fltest.records.cells import LOG_FILE, SPEC_FILE

# A repeat gets another hash seed, so that a result that depends on the order of a set shows.
FIRST_HASH_SEED, REPEAT_HASH_SEED = "1", "2"


def _worth_preloading(spec: RunSpec) -> list[str]:
    modules = list(engine_of(spec).preload(spec))
    if spec.app:  # a process with torch is slower to fork; its optimizers import torch._dynamo
        app = app_of(spec)
        modules += ["flwr.simulation"] * (app.framework == "flwr" and not app.components)
        modules += ["torch._dynamo"] * uses_torch(app_files(app.folder))
        return ["fltest.apps.run", "fltest.apps.requirements", "numpy.ma", *modules]
    modules.append("fltest.federation.facade")
    if spec.hunt:
        modules.append("fltest.hunting.run")
    if any(attack.name == "dlg" for attack in spec.attacks):
        modules.append("torch._dynamo")  # for L-BFGS
    return [*modules, *model_packages(spec)]


class _WarmProcess:
    """One interpreter that has imported these modules, and forks cells."""

    def __init__(self, python: str, modules: set[str], lifeline: int) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [python, "-m", "fltest.cell.warm", str(lifeline), *sorted(modules)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lifeline],
                env={**os.environ, **ENVIRONMENT, "PYTHONHASHSEED": FIRST_HASH_SEED, "PYTHONSAFEPATH": "1"},
            )

    def run(self, folder: Path) -> int:
        ours, theirs = multiprocessing.Pipe()
        with ours:
            with theirs:
                ours.send(str(folder.absolute()))
                socket.send_fds(self._control, [b"c"], [theirs.fileno()])
            try:
                return ours.recv()
            except EOFError:  # it was killed
                return FAILED


class Launcher:
    """Starts cells, which stop when it does."""

    def __init__(self) -> None:
        self._warm: dict[str, _WarmProcess] = {}
        # Every cell holds the reading end, and stops when the writing end closes, however this process ends.
        self._lifeline, self._hold = multiprocessing.Pipe(duplex=False)

    def warm_up(self, specs: list[RunSpec]) -> None:
        """Start a warm process for each of these cells' interpreters, with what they would import."""
        modules: dict[str, set[str]] = defaultdict(set)
        for spec in filter(has_this_fltest, specs):
            modules[interpreter_of(spec)].update(_worth_preloading(spec))
        self._warm |= {python: _WarmProcess(python, some, self._lifeline.fileno()) for python, some in modules.items()}

    def stop_all(self) -> None:
        """Tell every running cell to stop."""
        self._hold.close()

    def run(self, folder: Path, conda_folder: str | None = None, *, answers: int | None = None) -> int:
        """Run the cell whose spec.json is in the folder, and return its exit status.

        `answers` is an open file, which an app gets as its standard input.
        """
        job = Job.model_validate_json((folder / SPEC_FILE).read_bytes())
        # Under the probe a framework is imported anew, since it may choose its device then.
        warm = None if job.repeat or job.spec.cuda_probe or conda_folder else self._warm.get(interpreter_of(job.spec))
        if warm and warm.process.poll() is None:
            return warm.run(folder)
        seed = REPEAT_HASH_SEED if job.repeat else FIRST_HASH_SEED
        hiding = ["nice", "-n", "0"] * job.is_replay  # an editor's debugger follows only a command that is Python
        with (folder / LOG_FILE).open("wb") as log:
            return subprocess.call(
                [*hiding, *cell_command(job.spec, conda_folder), "--lifeline", folder],
                stdin=self._lifeline.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=[answers] if answers else [],
                env={**os.environ, **ENVIRONMENT, "PYTHONHASHSEED": seed, INPUT_VARIABLE: str(answers or "")},
            )


def describe_status(status: int, folder: Path) -> str:
    """What a cell's exit status says, for when it could write no record."""
    if OS_ERROR_BASE < status < 255:
        return f"cannot write in {folder} or in the temporary folder: {os.strerror(status - OS_ERROR_BASE)}"
    return f"the cell's process ended with status {status}"
