"""The user's files that a cell really read, by which a cached cell is known to be still true."""

import json
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from fltest._base.files import write_atomically
from fltest._base.seeds import stable_hash
from fltest._base.sources import file_digest
from fltest.records.stored import Record
from fltest.records.variables import Variables

INPUTS_FILE = "inputs.json"
CHANGED = "changed while the cell ran"  # in place of a digest
# An import lists the folder of a user's module, where configs, code and FLTest's own output come and go.
_NO_DATA = re.compile(r"\..*|.*\.(py|ya?ml)|__pycache__|results|reports")
Kind = Literal["file", "folder", "other", "absent"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}


class Input(Record):
    """What was found at a path. A path that was only looked at has no `digest`."""

    kind: Kind
    digest: str | None = None  # of a file's content, or of a folder's names
    target: str | None = None  # of a link
    stamp: str | None = None  # while a file's size and times stay the same, it need not be read again

    @classmethod
    def of(cls, path: Path, *, is_read: bool, began: float = float("inf")) -> "Input":
        """Describe the path as it is now. `began` is when the cell began, in nanoseconds."""
        try:
            facts = path.stat()
            kind = _KINDS.get(stat.S_IFMT(facts.st_mode), "other")
            if not is_read or kind == "other":  # a program may resolve a link, and then read where it led
                return cls(kind=kind, target=str(path.readlink()) if path.is_symlink() else None)
            if kind == "folder":
                names = sorted(entry.name for entry in path.iterdir() if not _NO_DATA.fullmatch(entry.name))
                return cls(kind=kind, digest=stable_hash(names))
            if facts.st_ctime_ns > began:
                return cls(kind=kind, digest=CHANGED)
            return cls(kind=kind, digest=file_digest(path), stamp=_stamp(facts))
        except OSError:
            return cls(kind="absent")

    def is_still_at(self, path: Path) -> bool:
        """Whether the path is as it was."""
        if self.stamp and path.is_file() and self.stamp == _stamp(path.stat()):
            return True
        now = Input.of(path, is_read=self.digest is not None)
        return (now.kind, now.digest, now.target) == (self.kind, self.digest, self.target)


def _stamp(facts: os.stat_result) -> str:
    """No program can set a file's ctime back, as it can its size and its mtime."""
    return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"


class Inputs(Record):
    """A cell's `inputs.json`. Paths inside `base_dir`, the config's folder, are relative to it."""

    base_dir: str
    files: Mapping[str, Input]
    variables: Variables

    @classmethod
    def in_folder(cls, folder: Path) -> "Inputs | None":
        """Open those of the cell in that folder. None if it could not note them all."""
        try:
            return cls.model_validate(json.loads((folder / INPUTS_FILE).read_bytes()))
        except (OSError, ValueError):
            return None

    def save(self, folder: Path) -> None:
        """Store them in the cell's folder."""
        # Not pydantic's JSON, which refuses a file name that is not UTF-8.
        write_atomically(folder / INPUTS_FILE, json.dumps(self.model_dump(exclude_none=True)))

    def are_unchanged(self, base_dir: str) -> bool:
        """Whether the cell would read the same again, from a config in that folder and in this environment."""
        if not self.variables.are_still_in(os.environ):
            return False
        for name, found in self.files.items():
            # After a move, a file outside may be reached by its old path or from the new place.
            beside = os.path.normpath(Path(base_dir, os.path.relpath(Path(self.base_dir, name), self.base_dir)))
            is_moved = base_dir != self.base_dir and found.kind == "file" and found.digest is not None
            if not all(map(found.is_still_at, {Path(base_dir, name), *([Path(beside)] if is_moved else [])})):
                return False
        return True
