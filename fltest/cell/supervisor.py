"""Runs a cell's work in a child, and leaves no process behind however it ends."""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import psutil

from fltest.cell.progress import CellProgress
from fltest.federation.status import CellStatus
from fltest.records.mishaps import OUT_OF_MEMORY, TIMED_OUT

POLL_SECONDS = 0.25
HANG_ROUNDS, HANG_SECONDS = 5, 2  # a round has hung if it has taken that many times the longest, and that long
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Interrupted(Exception):
    """Whoever started the cell has gone, or has asked it to stop."""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def supervise(
    work: Callable[[], None],
    status: CellStatus,
    timeout: float,
    lifeline: Any,
    progress: CellProgress,
    on_timeout: Callable[[CellStatus, int], None] | None = None,
) -> str | None:
    """Why the work failed, or None. `lifeline` becomes readable when the cell is no longer wanted."""
    # Simulators start processes in sessions of their own; as a subreaper we inherit their orphans.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    stop_signals: list[int] = []
    ended, ending = os.pipe()
    worker = os.fork()
    if worker == 0:
        _work_and_exit(work)
    os.close(ending)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, frame: stop_signals.append(received))
    began, deadline = time.time(), time.monotonic() + timeout
    try:
        while True:
            ready = wait([ended] if lifeline is None else [ended, lifeline], POLL_SECONDS)
            if stop_signals or lifeline in ready:
                raise Interrupted
            done, code = os.waitpid(worker, 0 if ended in ready else os.WNOHANG)
            if done and os.waitstatus_to_exitcode(code) == -signal.SIGKILL:
                status.add_mishap(OUT_OF_MEMORY)
            if reason := _dead_client(status) or status.error():
                return reason + (f" ({_ending(code)})" if done and code else "")
            if done:
                return f"the cell's process died ({_ending(code)})" if code else None
            progress.update()
            if time.monotonic() > deadline:
                if on_timeout:
                    on_timeout(status, worker)
                status.add_mishap(TIMED_OUT)
                return f"timed out after {timeout:g} s{_how_far(status, began)} (see the `timeout` key)"
    finally:
        _end_descendants(worker)
        progress.close()


def in_foreground(work: Callable[[], None], status: CellStatus, has_ended: Callable[[], bool]) -> bool:
    """Return whether the work failed. It has the terminal, and may wait at a debugger's prompt for any time."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (worker := os.fork()) == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _work_and_exit(work, has_own_group=False)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        while True:
            done, code = os.waitpid(worker, os.WNOHANG)
            if done or status.error() or has_ended():
                return bool(status.error() or (done and code and not has_ended()))
            time.sleep(POLL_SECONDS / 5)
    finally:
        _end_descendants(worker)


def _how_far(status: CellStatus, began: float) -> str:
    """A cell that is only long must not be called hung, so that word needs finished rounds to compare with."""
    ends, now = [began, *status.round_ends()], time.time()
    busy = ", ".join(dict.fromkeys(str(client) for _, client, _ in status.busy_clients()[:3]))
    where = f"round {len(ends)}" + (f", at client {busy}" if busy else "")
    if len(ends) == 1:
        return f" in {where}; no round had ended, so it is slow or stuck"
    waited, longest = now - ends[-1], max(later - earlier for earlier, later in itertools.pairwise(ends))
    if waited > max(HANG_SECONDS, HANG_ROUNDS * longest):
        return f"; it hung in {where}, for {waited:.0f} s, where no earlier round took over {longest:.2g} s"
    return f" in {where}; it was still making progress, so give it more time"


def _work_and_exit(work: Callable[[], None], *, has_own_group: bool = True) -> None:
    code = 1
    try:
        if has_own_group:  # only the terminal's own group may read from it
            os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        work()
        code = 0
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _ending(wait_status: int) -> str:
    code = os.waitstatus_to_exitcode(wait_status)
    if code >= 0:
        return f"exit code {code}"
    return signal.Signals(-code).name + (", as when memory runs out" if -code == signal.SIGKILL else "")


def _dead_client(status: CellStatus) -> str | None:
    for marker in status.busy_clients():
        process, client, round = marker
        try:
            alive = psutil.Process(process).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            alive = False
        if not alive and marker in status.busy_clients():
            return f"client {client} died in round {round}"
    return None


def _end_descendants(worker: int) -> None:
    if sys.platform != "linux":  # no subreaper there, so orphans are reached through their group
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)
