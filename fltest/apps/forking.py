"""Running a function on a copy of this whole process, so that nothing that it changes in memory lasts."""

import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

from fltest._base.errors import FLTestError
from fltest.apps.errors import describe_error
from fltest.checks._replay import ReplayError
from fltest.isolation import trials
from fltest.isolation.protection import NO_PROTECTION, allows_made_up_inputs

Value = TypeVar("Value")


def patience(seconds: float) -> float:
    """How long to wait for something that took this long before."""
    return 60 + 20 * seconds


def replay_in_fork(work: Callable[[], Value], timeout: float) -> Value:
    """As `in_fork`, for work on made-up inputs: what it writes is thrown away, and it reaches no service."""
    if not allows_made_up_inputs():
        raise ReplayError(NO_PROTECTION)
    return in_fork(work, timeout, is_replay=True)


def rewind_files(mark: int) -> None:
    """Before a probe, put the app's files back as they were when `mark_files` gave that mark."""
    try:
        trials.rewind(mark)
    except (OSError, FLTestError) as error:
        raise ReplayError(f"the app's files could not be put back as its call found them: {error}") from None


def in_fork(work: Callable[[], Value], timeout: float, *, is_replay: bool = False) -> Value:
    """What `work` returns. Raises ReplayError if it raises, dies or takes too long."""
    reader, writer = Pipe(duplex=False)
    has_threads = threading.active_count() > 1
    child = os.fork()
    if child == 0:
        try:
            if is_replay:
                trials.isolate_fork([writer.fileno()], beside_threads=has_threads)
            writer.send((work(), None))
        except BaseException as error:  # the app's code
            writer.send((None, describe_error(error)))
        finally:
            os._exit(0)
    writer.close()
    try:
        value, problem = reader.recv() if reader.poll(timeout) else (None, f"no answer in {timeout:.0f} s")
    except EOFError:
        value, problem = None, "its process died"
    finally:
        reader.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        if is_replay:
            trials.clear_up_after(child)
    if problem:
        raise ReplayError(problem)
    return value  # type: ignore[return-value]
