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
from fltest.isolation import kernel
from fltest.isolation.monitor import CHANGES, ON_NAMES, Use

MOST_LINKS = 40  # on the way to one file, as in the kernel
USES = (*CHANGES, Use.LOOK, Use.RESOLVE, Use.LIST)  # those that a mirror must hear of before they are made
RESOLVED_BYTES, LARGEST_DATABASE = 2**26, 2**31  # of the files that are copied in case they will be written
_SQLITE, _BLOCK, _EXCHANGE = b"SQLite format 3\0", 4096, 2


class Mirror:
    """Makes the mirror in the folder `layer`."""

    def __init__(self, layer: Path) -> None:
        self.files = layer / "files"
        self.files.mkdir()
        self._link_entries(Path("/"), self.files)
        self._bytes_left = RESOLVED_BYTES
        self._listed: set[tuple[Path, int]] = set()

    def twin_of(self, real: Path) -> Path:
        """Return the place in the mirror that stands for an absolute path."""
        return self.files / real.relative_to("/")

    def prepare(self, use: Use, twin: Path) -> None:
        """Make a twin fit for a use that is about to be made of it."""
        if use in CHANGES:
            self.make_own(twin, follows_last=use not in ON_NAMES)
        elif use is Use.LIST:
            self._open_folders_in(twin)
        elif twin.is_symlink() and twin.is_dir():  # so that a path which is resolved stays in the mirror
            self.make_own(twin)
        elif use is Use.RESOLVE and self._leads_out(twin) and twin.is_file():
            self._copy_if_worth_it(twin)

    def _open_folders_in(self, twin: Path) -> None:
        """A walk enters no link, and deletes one as if it were a file."""
        if (listed := (twin, twin.stat().st_ino)) not in self._listed:  # a long listing takes many calls
            self._listed.add(listed)
            for entry in list(twin.iterdir()):
                with suppress(OSError):
                    if entry.is_dir() and self._leads_out(entry):
                        self._open_folder(entry, entry.readlink())

    def _leads_out(self, twin: Path) -> bool:
        return twin.is_symlink() and not (twin.parent / twin.readlink()).is_relative_to(self.files)

    def _copy_if_worth_it(self, twin: Path) -> None:
        """A resolved link names the real file, which cannot be written. SQLite resolves every path that it opens."""
        size = twin.stat().st_size
        with twin.open("rb") as content:
            is_database = size <= LARGEST_DATABASE and _SQLITE.startswith(content.read(len(_SQLITE)))
        if is_database or size + _BLOCK <= self._bytes_left:
            self._bytes_left -= 0 if is_database else size + _BLOCK
            self.make_own(twin)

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
        try:  # in one step, as other threads go on reading
            kernel.call("renameat2", kernel.AT_FDCWD, draft, kernel.AT_FDCWD, twin, _EXCHANGE)
        except OSError:
            twin.unlink()
            draft.rename(twin)
        else:
            draft.unlink()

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
