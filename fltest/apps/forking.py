"""Running a function on a copy of this whole process, so that nothing that it changes in memory lasts."""

import os
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

from fltest.apps.calls import ReplayError
from fltest.apps.errors import describe_error
from fltest.isolation.protection import NO_PROTECTION, allows_made_up_inputs, isolate_fork

Value = TypeVar("Value")


def patience(seconds: float) -> float:
    """How long to wait for something that took this long before."""
    return 60 + 20 * seconds


def replay_in_fork(work: Callable[[], Value], timeout: float) -> Value:
    """As `in_fork`, for work on made-up inputs: what it writes is thrown away, and it reaches no service."""
    if not allows_made_up_inputs():
        raise ReplayError(NO_PROTECTION)
    return in_fork(work, timeout, isolate_fork)


def in_fork(work: Callable[[], Value], timeout: float, prepare: Callable[[list[int]], None] | None = None) -> Value:
    """What `work` returns. Raises ReplayError if it raises, dies or takes too long."""
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            if prepare:
                prepare([writer.fileno()])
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
    if problem:
        raise ReplayError(problem)
    return value  # type: ignore[return-value]
