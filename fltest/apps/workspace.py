"""The copy that an app runs from, since apps write into their working folder."""

import importlib
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from fltest._base.sources import file_digest, is_installed
from fltest.apps.errors import COPY_FOLDER
from fltest.config.apps import app_files
from fltest.federation.status import CellStatus

_NOT_THE_USERS = ("fltest", "__main__", "__mp_main__")


def copy_app(folder: Path, scratch: Path) -> Path:
    """Copy the app. The two folders above the copy hold links to the app's neighbours, so `../data` still works."""
    copy = scratch / COPY_FOLDER / "up"
    for original in (folder.parent, folder):
        copy.mkdir(parents=True)
        with suppress(OSError):  # a folder above may not be listable
            for neighbour in original.parent.iterdir():
                if neighbour != original:
                    (copy / neighbour.name).symlink_to(neighbour)
        copy /= original.name or "root"
    copy.mkdir()
    for file in app_files(folder):
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.is_file():
            shutil.copyfile(file, target)
            target.chmod(file.stat().st_mode | 0o600)
        elif file.is_symlink():
            linked = Path(os.path.realpath(file))
            target.symlink_to(copy / linked.relative_to(folder) if linked.is_relative_to(folder) else linked)
        else:
            target.mkdir(exist_ok=True)
    return copy


def uses_torch(folder: Path) -> bool:
    """Whether the app's code names it."""
    files = (file for file in app_files(folder) if file.suffix == ".py" and file.is_file())
    return any(re.search(rb"(import|from) +(torch|lightning|transformers)", file.read_bytes()) for file in files)


def preload_torch() -> None:
    """It can be seeded and watched only once it is loaded. If it is missing, the app's own import will say so."""
    with suppress(ImportError):
        importlib.import_module("torch")


def note_outside_code(status: CellStatus, scratch: Path) -> None:
    """Record the user's modules that this process ran from outside the app's folder, as from an editable install."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in _NOT_THE_USERS and not is_installed(file):
            path = Path(file).resolve()
            if path.is_file() and "-packages/" not in str(path) and not path.is_relative_to(scratch):
                status.add_imported(str(path), file_digest(path))
