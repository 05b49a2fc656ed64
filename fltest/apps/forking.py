"""Running a function on a copy of this whole process, so that nothing that it changes in memory lasts."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, NoReturn, TypeVar

from fltest._base.errors import FLTestError
from fltest.apps.debugging import allow_breakpoints
from fltest.apps.errors import describe_error
from fltest.apps.watching import OTHER_LIBRARIES
from fltest.checks._replay import ReplayError
from fltest.isolation import trials
from fltest.isolation.protection import NO_PROTECTION, allows_made_up_inputs

Value = TypeVar("Value")


def patience(seconds: float) -> float:
    """How long to wait for something that took this long before."""
    return 60 + 20 * seconds


def survives_fork() -> bool:
    """Whether a copy of this process can still train. The threads of these libraries, and CUDA, do not come along."""
    torch = sys.modules.get("torch")
    return sys.modules.keys().isdisjoint(OTHER_LIBRARIES) and not (torch and torch.cuda.is_initialized())


def replay_in_fork(work: Callable[[], Value], timeout: float) -> Value:
    """As `in_fork`, for work on made-up inputs: what it writes is thrown away, and it reaches no service."""
    return in_fork(work, timeout, is_replay=True)


def rewind_files(mark: int) -> None:
    """Before a probe, put the app's files back as they were when `mark_files` gave that mark."""
    try:
        trials.rewind(mark)
    except (OSError, FLTestError) as error:
        raise ReplayError(f"the app's files could not be put back as its call found them: {error}") from None


class Fork:
    """A copy of this process that gives one answer. Both go on from where it is made, and `is_child` tells which."""

    def __init__(self, *, is_replay: bool) -> None:
        if is_replay and not allows_made_up_inputs():
            raise ReplayError(NO_PROTECTION)
        (self._reader, self._writer), self._is_replay = Pipe(duplex=False), is_replay
        has_threads = threading.active_count() > 1
        sys.stdout.flush()
        self._child = os.fork()
        self.is_child = self._child == 0
        if not self.is_child:
            self._writer.close()
        elif is_replay:
            try:
                allow_breakpoints(are_allowed=False)
                trials.isolate_fork([self._writer.fileno()], beside_threads=has_threads)
            except BaseException as error:
                self.answer(None, describe_error(error))

    def answer(self, value: object, problem: str | None = None) -> NoReturn:
        """End the copy."""
        try:
            self._writer.send((value, problem))
        except Exception as error:  # it cannot be pickled
            self._writer.send((None, describe_error(error)))
        finally:
            os._exit(0)

    def result(self, timeout: float) -> Any:
        """Return the copy's answer. Raises ReplayError if it has a problem, dies or takes too long."""
        try:
            is_ready = self._reader.poll(timeout)
            value, problem = self._reader.recv() if is_ready else (None, f"no answer in {timeout:.0f} s")
        except EOFError:
            value, problem = None, "its process died"
        finally:
            self._reader.close()
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
            if self._is_replay:
                trials.clear_up_after(self._child)
        if problem:
            raise ReplayError(problem)
        return value


def in_fork(work: Callable[[], Value], timeout: float, *, is_replay: bool = False) -> Value:
    """Return what `work` returns. Raises ReplayError if it raises, dies or takes too long."""
    if (fork := Fork(is_replay=is_replay)).is_child:
        try:
            value = work()
        except BaseException as error:  # the app's code
            fork.answer(None, describe_error(error))
        fork.answer(value)
    return fork.result(timeout)
