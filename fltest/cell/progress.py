"""A running cell's round, rate and time left: a line in its log, and a file for whoever watches."""

import time
from contextlib import suppress
from pathlib import Path

from fltest._base.files import write_atomically
from fltest.federation.status import CellStatus
from fltest.records.cells import PROGRESS_FILE

QUIET_SECONDS = 1  # between two lines; most cells end sooner


def clock(seconds: float) -> str:
    """As 1:05 or 2:01:05."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class CellProgress:
    """`total` is None where only the cell knows how many rounds it will run."""

    def __init__(self, folder: Path, status: CellStatus, total: int | None) -> None:
        self._file, self._status, self._total = folder / PROGRESS_FILE, status, total
        self._said = (0, time.monotonic())
        self._first: tuple[int, float] | None = None  # the rate leaves out the start, and rounds that were resumed

    def update(self) -> None:
        """Say so if a round has ended."""
        done, now = self._status.open_round() - 1, time.monotonic()
        if done and not self._first:
            self._first = done, now
        if not self._first or done == self._said[0] or now < self._said[1] + QUIET_SECONDS:
            return
        self._said, line = (done, now), f"round {done}" + (f"/{self._total}" if self._total else "")
        if done > self._first[0]:
            each = (now - self._first[1]) / (done - self._first[0])
            line += f", {each:.3g} s a round" + (f", {clock(each * (self._total - done))} left" if self._total else "")
        with suppress(OSError):  # a full disk is reported by what needs it
            print(line, flush=True)
            write_atomically(self._file, line)

    def close(self) -> None:
        """The cell runs no longer."""
        self._file.unlink(missing_ok=True)
