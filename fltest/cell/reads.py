"""Gathering the user's files that a cell reads, out of all the paths that its processes use."""

import importlib.util
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from fltest._base.sources import is_installed
from fltest.cell.environment import PACKAGE
from fltest.cell.variables import variables_read
from fltest.config.job import Job
from fltest.isolation.monitor import Use
from fltest.records.inputs import CHANGED, Input, Inputs
from fltest.records.variables import Variables

USES = (Use.READ, Use.LOOK)
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/lib", "/usr/lib", "/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
_OF_PYTHON = ("lib", "bin/", "share/locale/", "pyvenv.cfg")
_SHARED = ("/usr/share/locale/", "/usr/share/zoneinfo/", "/usr/share/ca-certificates/")  # a dataset may lie beside them


class Reads:
    """Leaves out what the cell's fingerprint already stands for: the system, the packages and the prepared data."""

    def __init__(self, job: Job, folder: Path, scratch: Path) -> None:
        self._base_dir, self._began = job.spec.base_dir, time.time_ns()
        self._scratch, self._environment = scratch, dict(os.environ)
        self._sources = job.user_files  # a framework may run copies of them
        environments = (f"{prefix}/{part}" for prefix in {sys.prefix, sys.base_prefix} for part in _OF_PYTHON)
        own = (f"{place}/" for place in (PACKAGE, scratch, scratch.resolve(), folder, job.data_dir))
        self._left_out = (*_SYSTEM, *_SHARED, *environments, *own)
        self._searched = {*sys.path, str(PACKAGE.parent)}  # an import lists these, and then opens what it needs
        self._is_read: dict[str, bool] = {}
        self._existed: dict[str, bool] = {}

    def observe(self, use: Use, path: str) -> None:
        """Note one use of an absolute path. This runs while the cell waits, so the sorting out is left for later."""
        if use in USES and not f"{path}/".startswith(self._left_out):
            self._is_read[path] = self._is_read.get(path, False) or use is Use.READ
            if path not in self._existed:
                self._existed[path] = os.path.exists(path)  # noqa: PTH110

    def inputs(self, earlier: Inputs | None) -> Inputs:
        """Describe the files as they are now, with those of the attempt that this one went on from."""
        reads = {
            str(Path(self._base_dir, name)): bool(one.digest)
            for name, one in (earlier.files if earlier else {}).items()
        }
        come_or_gone = set()
        for used, is_read in self._is_read.items():
            path = _source_of(_without_dots(used))
            is_device = f"{path}/".startswith("/dev/") and not path.startswith("/dev/shm/")
            if not (is_device or is_installed(f"{path}/") or f"{path}/".startswith(self._left_out)):
                reads[path] = reads.get(path, False) or (is_read and path not in self._searched)
                if "__pycache__" not in used and self._existed[used] != os.path.exists(used):  # noqa: PTH110
                    come_or_gone.add(path)
        files = {path: Input.of(Path(path), is_read=is_read, began=self._began) for path, is_read in reads.items()}
        files |= dict.fromkeys(come_or_gone, Input(kind="other", digest=CHANGED))
        opened = (Path(path) for path, one in files.items() if one.kind == "file" and one.digest)
        names = variables_read(self._scratch, [*opened, *map(Path, self._sources)])
        return Inputs(
            variables=Variables.of(names, self._environment, earlier.variables if earlier else None),
            base_dir=self._base_dir,
            files={path.removeprefix(f"{self._base_dir}/"): files[path] for path in sorted(files)},
        )


def _without_dots(path: str) -> str:
    """Links after the last `..` stay as they are, so that a link which is pointed elsewhere counts as a change."""
    start, dots, rest = f"{path}/".rpartition("/../")
    return os.path.normpath(Path(os.path.realpath(start + dots), rest) if dots else path)


def _source_of(path: str) -> str:
    """Python opens a module's bytecode in place of its source."""
    with suppress(ValueError):
        return importlib.util.source_from_cache(path)
    return path
