"""Noting what each path held before the protected code changed it, so that the change can be undone.

The supervisor writes the journal, since the monitor tells it of each change first. It has one book for the whole run,
and one for each replay that is under way. `undo.py` reads them.
"""

import errno
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fltest.isolation.mirror import MOST_LINKS
from fltest.isolation.monitor import ON_NAMES, Notice, Use

VARIABLE = "FLTEST_JOURNAL"  # its folder, for all processes of a cell
WHOLE_RUN = "run"  # a book's folder; a replay's is named after its session
ENTRIES, MARKS = "entries", "marks"  # the second grows by a byte with each mark
LARGEST_COPY = 2**31


class Entry(NamedTuple):
    """What a path held at its first change after a mark. A folder's entry follows those of all that was in it."""

    mark: int
    path: str
    kind: Literal["absent", "file", "link", "folder", "lost", "other"]
    detail: str = ""  # the copy of a file, the target of a link, or the stamp of a file that could not be copied


def stamp_of(facts: os.stat_result) -> str:
    """Return a text that changes when the file is written."""
    return f"{facts.st_size} {facts.st_mtime_ns}"


class _Book:
    def __init__(self, folder: Path, root: Path, mark: int) -> None:
        self.mark, self._folder, self._root = mark, folder, root
        self._is_safe: dict[Path, bool] = {}

    def save(self, path: Path, use: Use) -> bool:
        """Return whether a change to the path can be undone."""
        for step in (path, *path.parents):
            if step in self._is_safe:
                return self._is_safe[step]
        place, is_safe = self._root / path.relative_to("/"), True
        try:
            facts = place.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return self._add(Entry(self.mark, str(path), "absent"))
        if stat.S_ISDIR(facts.st_mode):
            with os.scandir(place) as inside:
                if use is not Use.MOVE and (use is not Use.ENTRY or any(inside)):  # the call leaves it as it is
                    return True
                for one in inside:
                    is_safe &= self.save(path / one.name, use)
            return self._add(Entry(self.mark, str(path), "folder"), is_safe=is_safe)
        if stat.S_ISLNK(facts.st_mode):
            return self._add(Entry(self.mark, str(path), "link", str(place.readlink())))
        if not stat.S_ISREG(facts.st_mode):
            return self._add(Entry(self.mark, str(path), "other"))
        copy = self._folder / uuid.uuid4().hex
        with suppress(OSError):
            if facts.st_size <= min(LARGEST_COPY, shutil.disk_usage(self._folder).free // 4):
                return self._add(Entry(self.mark, str(path), "file", str(shutil.copy2(place, copy))))
        return self._add(Entry(self.mark, str(path), "lost", stamp_of(facts)), is_safe=False)

    def _add(self, entry: Entry, *, is_safe: bool = True) -> bool:
        with (self._folder / ENTRIES).open("a") as entries:
            print(json.dumps(entry), file=entries)
        self._is_safe[Path(entry.path)] = is_safe
        return is_safe


class Journal:
    """`is_rewound` says which paths the book of the whole run follows."""

    def __init__(self, folder: Path, is_rewound: Callable[[Path], bool]) -> None:
        self.folder, self._is_rewound = folder, is_rewound
        self._root = folder / "root"
        (folder / WHOLE_RUN).mkdir(parents=True)
        (folder / MARKS).touch()
        self._whole = _Book(folder / WHOLE_RUN, self._root, 0)
        self._replays: dict[int, _Book] = {}

    def follow_this_process(self) -> None:
        """Call this in the protected process, whose view of the files is the one to be noted."""
        self._root.symlink_to(f"/proc/{os.getpid()}/root")
        os.environ[VARIABLE] = str(self.folder)

    def replay_of(self, process: int) -> int | None:
        """Return the session of the replay that a process belongs to, if any."""
        with suppress(OSError):
            if (self.folder / str(session := os.getsid(process))).exists():
                return session
        return None

    def observe(self, notice: Notice) -> int:
        """Save what is about to change. Return an errno if a replay makes a change that could not be undone, or 0."""
        session = self.replay_of(notice.process)
        try:
            mark = (self.folder / MARKS).stat().st_size
            if not (mark or session) or not notice.path.startswith("/"):
                return 0
            path = self._resolved(Path(notice.path), follows_last=notice.use not in ON_NAMES)
            if path.is_relative_to("/proc") or path.is_relative_to(self.folder):
                return 0
            if mark != self._whole.mark:
                self._whole = _Book(self.folder / WHOLE_RUN, self._root, mark)
            if mark and self._is_rewound(path):  # also for a replay, whose undoing must not pass for the first change
                self._whole.save(path, notice.use)
            if session is None or self._is_in_own_layer(path, notice.process):
                return 0
            return 0 if self._book_of(session).save(path, notice.use) else errno.EACCES
        except OSError as error:
            return (error.errno or errno.EACCES) if session else 0

    def _is_in_own_layer(self, path: Path, process: int) -> bool:
        """Such a change ends with its replay, and to undo it could harm what a thread of the real run writes."""
        for folder in path.parents:
            with suppress(FileNotFoundError, NotADirectoryError):
                return (
                    Path(f"/proc/{process}/root{folder}").stat().st_dev != Path(f"{self._root}{folder}").stat().st_dev
                )
        return False

    def _book_of(self, session: int) -> _Book:
        folder = self.folder / str(session)
        if not (folder / ENTRIES).exists():  # an earlier replay may have had that number
            self._replays[session] = _Book(folder, self._root, 0)
        return self._replays[session]

    def _resolved(self, path: Path, *, follows_last: bool) -> Path:
        """The kernel would follow an absolute link into the supervisor's own files."""
        here, waiting, links_left = Path("/"), list(path.parts), MOST_LINKS
        while waiting:
            part = waiting.pop(0)
            here = here.parent if part == ".." else here / part
            if (waiting or follows_last) and links_left and here.name:
                with suppress(OSError):  # it is no link
                    waiting[:0] = Path(f"{self._root}{here}").readlink().parts
                    here, links_left = here.parent, links_left - 1
        return here
