"""Keeping the real run, each replay and each probe from seeing what another has written."""

import os
import shutil
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fltest._base.errors import CannotRunError
from fltest.isolation import descriptors, network, overlay
from fltest.isolation.journal import ENTRIES, WHOLE_RUN
from fltest.isolation.protection import Means, Protection, works_in_a_fork
from fltest.isolation.responses import Bodies
from fltest.isolation.undo import undo


def isolate_fork(pipes: Collection[int], *, beside_threads: bool) -> None:
    """Make this fork fit for made-up inputs while the real run goes on. It keeps only these pipes."""
    protection = Protection.entered
    assert protection and protection.means is not Means.NONE
    os.setsid()
    (protection.journal.folder / str(os.getpid())).mkdir()
    if protection.means is Means.OVERLAY:
        overlay.add_throwaway_layer(protection.scratch)
    # Without a layer of its own, undoing a file would also undo what a thread of the real run adds to it meanwhile.
    descriptors.reopen_all(discards_output=beside_threads and protection.means is Means.LANDLOCK)
    network.cut_off(protection.gate, pipes_but=pipes)


def clear_up_after(fork: int) -> None:
    """End what an isolated fork has started, and undo what it has changed."""
    assert Protection.entered
    book = Protection.entered.journal.folder / str(fork)
    with suppress(ProcessLookupError):
        os.killpg(fork, signal.SIGKILL)
    # To close a file here would give up this process's locks on it.
    if (book / ENTRIES).exists() and not works_in_a_fork(lambda: undo(book)):
        raise CannotRunError("FLTest could not undo what a replay of the aggregation wrote, so the run cannot go on")
    shutil.rmtree(book, ignore_errors=True)


def rewind(mark: int) -> None:
    """Put the files back as they were at a mark. A download stays, since a probe could not fetch it again."""
    protection = Protection.entered
    if not (protection and protection.is_watched):
        return
    bodies = Bodies(protection.scratch)

    def is_spared(path: Path) -> bool:
        # A folder that was made for a download also holds what was unpacked from it.
        files = path.iterdir() if path.is_dir() else [path]
        return not protection.is_rewound(path) or any(bodies.place_of(file) is not None for file in files)

    undo(protection.journal.folder / WHOLE_RUN, mark, is_spared)
    for file in descriptors.open_files():  # a write beyond the end would leave a gap
        if file.flags & os.O_ACCMODE and os.lseek(file.descriptor, 0, os.SEEK_CUR) > os.fstat(file.descriptor).st_size:
            os.lseek(file.descriptor, 0, os.SEEK_END)
