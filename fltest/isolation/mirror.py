"""A stand-in for the file system that needs no help from the kernel: a tree of links to the real files.

The twin of `/data/app` is `<layer>/files/data/app`. Before something is changed through a twin, the links on its way
become folders and copies of the mirror's own, so the change never reaches the real file.
"""

import errno
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from fltest._base.files import copy_file

MOST_LINKS = 40  # on the way to one file, as in the kernel


class Mirror:
    """Makes the mirror in the folder `layer`."""

    def __init__(self, layer: Path) -> None:
        self.files = layer / "files"
        self.files.mkdir()
        self._link_entries(Path("/"), self.files)

    def twin_of(self, real: Path) -> Path:
        """Return the place in the mirror that stands for an absolute path."""
        return self.files / real.relative_to("/")

    def make_own(self, twin: Path, *, follows_last: bool = True, links_left: int = MOST_LINKS) -> Path:
        """Turn each link on the way to `twin` into a folder or a copy, and return where that way ends."""
        here, parts = self.files, twin.relative_to(self.files).parts
        for number, part in enumerate(parts, start=1):
            here = (here if here == self.files else here.parent) if part == ".." else here / part
            if not here.is_symlink():
                continue
            if not links_left:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target = here.parent / here.readlink()
            is_stand_in = self.twin_of(target) == here
            if number == len(parts) and not follows_last and not is_stand_in:
                break
            if target.is_relative_to(self.files):
                here = self.make_own(target, links_left=links_left - 1)
            elif target.is_dir():
                self._open_folder(here, target)
            elif target.is_file() and (follows_last or number < len(parts)):
                copy_file(target, here)
        return here

    def _open_folder(self, twin: Path, real: Path) -> None:
        draft = Path(tempfile.mkdtemp(dir=self.files.parent))
        self._link_entries(real, draft)
        twin.unlink()
        draft.rename(twin)

    def _link_entries(self, real: Path, folder: Path) -> None:
        with suppress(PermissionError):  # `open_way` adds what is known to lie in a folder that cannot be listed
            for entry in real.iterdir():
                self._link(entry, folder / entry.name)

    def _link(self, real: Path, twin: Path) -> None:
        """A link of the user's leads to the twin of its target, so that the mirror is not left through it."""
        twin.symlink_to(self.twin_of(Path(os.path.realpath(real))) if real.is_symlink() else real)

    def open_way(self, real: Path) -> Path:
        """Give a resolved folder and all above it twins that are the mirror's own, and return its twin."""
        for step in (*reversed(real.parents), real):
            if not os.path.lexists(self.twin_of(step)):
                self._link(step, self.twin_of(step)) if step.exists() else self.twin_of(step).mkdir()
            self.make_own(self.twin_of(step))
        return self.twin_of(real)
