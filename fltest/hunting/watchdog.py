"""Ending a trial that loops without end, so that the hunt goes on.

Processor time is what counts, so a busy machine raises no alarm. A trial that waits is left to the cell's `timeout`.
"""

import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from fltest._base.usercode import package_path

FIRST_LIMIT = 60.0  # seconds, until a trial has ended
LEAST_LIMIT = 4.0
TIMES_LONGEST = 50
_SAMPLES, _SAMPLE_SECONDS = 20, 0.01


class Watchdog:
    """Allows each trial many times as long as the longest that has ended."""

    def __init__(self) -> None:
        self._longest: float | None = None

    @contextmanager
    def watching(self, report: Callable[[str], None]) -> Iterator[None]:
        """Past the limit, `report` is told where the loop is, and SystemExit is raised in it."""
        limit = FIRST_LIMIT if self._longest is None else max(LEAST_LIMIT, TIMES_LONGEST * self._longest)
        stacks: list[list[FrameType]] = []
        modules = modules_at_start = len(sys.modules)

        def on_timer(signum: int, frame: FrameType | None) -> None:
            nonlocal modules
            if modules != len(sys.modules):  # the time went into imports
                modules = len(sys.modules)
                signal.setitimer(signal.ITIMER_VIRTUAL, limit, _SAMPLE_SECONDS)
                return
            stacks.append([one for one, _ in traceback.walk_stack(frame)])
            if len(stacks) % _SAMPLES == 0:  # and again, if the code catches it
                loop = next(one for one in stacks[-1] if all(one in stack for stack in stacks))
                file = package_path(loop.f_code.co_filename)
                report(f"still running after {limit:.0f} s of processor time, in {loop.f_code.co_name} of {file}")
                raise SystemExit(1)

        previous, start = signal.signal(signal.SIGVTALRM, on_timer), time.process_time()
        signal.setitimer(signal.ITIMER_VIRTUAL, limit, _SAMPLE_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)
            if not stacks and modules_at_start == len(sys.modules):
                self._longest = max(self._longest or 0, time.process_time() - start)
