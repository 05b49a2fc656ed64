"""Putting files back as the journal has noted them. This runs inside the protection, so it can harm no real file."""

import filecmp
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fltest._base.errors import FLTestError
from fltest.isolation import descriptors
from fltest.isolation.journal import ENTRIES, MARKS, VARIABLE, Entry, stamp_of


def mark_files() -> int:
    """Return a mark for the files as they are now. Any process of a cell may ask for one."""
    if VARIABLE not in os.environ:
        return 0
    with Path(os.environ[VARIABLE], MARKS).open("ab", buffering=0) as marks:
        marks.write(b".")
        mark = marks.tell()
    # The monitor hears no write to an open file. A call that must fail makes it save one, and keeps the file's locks.
    for path in descriptors.writable_paths():
        with suppress(OSError):
            path.rmdir()
    return mark


def undo(book: Path, mark: int = 0, is_spared: Callable[[Path], bool] = lambda path: False) -> None:
    """Undo the book's changes since the mark. What `is_spared` names is not removed."""
    state: dict[Path, Entry] = {}
    for line in (book / ENTRIES).read_text().splitlines() if (book / ENTRIES).exists() else ():
        entry = Entry(*json.loads(line))
        path = Path(entry.path)
        if entry.mark >= mark and state.keys().isdisjoint((path, *path.parents)):
            state[path] = entry
    for path, entry in sorted(state.items()):
        _put_back(path, entry, is_spared)
        for inner in list(path.iterdir()) if entry.kind == "folder" else ():
            if inner not in state:
                _remove(inner, is_spared)


def _put_back(path: Path, entry: Entry, is_spared: Callable[[Path], bool]) -> None:
    is_link = path.is_symlink()
    if entry.kind == "absent":
        _remove(path, is_spared)
    elif entry.kind == "lost" and not (path.exists() and stamp_of(path.stat()) == entry.detail):
        raise FLTestError(f"{path.name} has changed since, and was too large for FLTest to keep a copy")
    elif entry.kind == "link" and not (is_link and path.readlink() == Path(entry.detail)):
        _remove(path)
        path.symlink_to(entry.detail)
    elif entry.kind == "folder" and (is_link or not path.is_dir()):
        _remove(path)
        path.mkdir()
    elif entry.kind == "file":
        if is_link or not path.is_file():
            _remove(path)
        _write_back(Path(entry.detail), path)


def _write_back(copy: Path, path: Path) -> None:
    """The file is written in place, since it may be open or mapped."""
    filecmp.clear_cache()
    if not (path.exists() and filecmp.cmp(copy, path, shallow=False)):
        with suppress(OSError):
            path.chmod(0o600)
        with copy.open("rb") as content, path.open("r+b" if path.exists() else "wb") as target:
            shutil.copyfileobj(content, target)
            target.truncate()
    if len({(facts.st_mode, facts.st_mtime_ns) for facts in (copy.stat(), path.stat())}) > 1:
        shutil.copystat(copy, path)


def _remove(path: Path, is_spared: Callable[[Path], bool] = lambda path: False) -> None:
    if not os.path.lexists(path) or is_spared(path):
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for inner in list(path.iterdir()):
        _remove(inner, is_spared)
    if not any(path.iterdir()):
        path.rmdir()
