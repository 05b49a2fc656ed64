"""Progress while cells run, read from their folders so that cluster jobs count too."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn

from fltest.pipeline.plan import Cell
from fltest.records.cells import FAILURE_FILE
from fltest.reporting.terminal import make_console, say

SECONDS_BETWEEN_LINES = 10


class ProgressWatcher:
    """Shows a bar if `live` and on a terminal, and otherwise a line now and then."""

    def __init__(self, pending: Sequence[Cell], cached: int, *, live: bool) -> None:
        self._waiting = list(pending)
        self._total, self._cached = len(pending), cached
        self._done = self._failed = 0
        self._started = time.monotonic()
        self._console = make_console()
        self._live = live and self._console.is_terminal
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Print the last line."""
        self._stopping.set()
        self._thread.join()

    def _line(self) -> str:
        line = f"{self._done}/{self._total} done, {self._cached} cached, {self._failed} failed"
        if 0 < self._done < self._total and not self._stopping.is_set():
            left = round((time.monotonic() - self._started) / self._done * (self._total - self._done))
            line += f", about {left // 60}:{left % 60:02} left"
        return line

    def _scan(self) -> None:
        still_waiting = []
        for cell in self._waiting:
            failed = Path(cell.folder, FAILURE_FILE).exists()
            if failed or Path(cell.metrics).exists():
                self._done += 1
                self._failed += failed
            else:
                still_waiting.append(cell)
        self._waiting = still_waiting

    def _watch(self) -> None:
        live = self._live
        bar = Progress(BarColumn(), TextColumn("{task.description}"), console=self._console, transient=True)
        task = bar.add_task(self._line(), total=self._total)
        if live:
            bar.start()
        elif self._total:
            say(self._console, self._line())
        pause, said = 0.3, self._done
        while not self._stopping.wait(pause if live else max(pause, SECONDS_BETWEEN_LINES)):
            began = time.monotonic()
            self._scan()
            pause = max(0.3, 100 * (time.monotonic() - began))  # watching takes a hundredth of a core at most
            bar.update(task, completed=self._done, description=self._line())
            if not live and self._done > said:
                said = self._done
                say(self._console, self._line())
        if live:
            bar.stop()
        self._scan()
        say(self._console, self._line())
