"""One run at a time in a working folder."""

import atexit
from pathlib import Path

import filelock

from fltest._base.errors import FLTestError
from fltest._base.files import check_writable
from fltest.pipeline.plan import RESULTS

PATIENCE_SECONDS = 5  # long enough for an interrupted run to wind down


def lock_folder() -> bool:
    """Hold the folder until this process ends, however it ends. Returns whether the last holder was killed."""
    check_writable(Path(RESULTS))
    lock, running = filelock.FileLock(Path(RESULTS, ".lock")), Path(RESULTS, ".running")
    try:
        lock.acquire(PATIENCE_SECONDS)
    except filelock.Timeout:
        raise FLTestError(
            f"another FLTest run is running in {Path.cwd()}; wait for it, or use another folder"
        ) from None
    was_killed = running.exists()
    running.touch()
    atexit.register(lock.release)
    atexit.register(running.absolute().unlink, missing_ok=True)
    return was_killed
