"""The work of the rules `train` and `repeat`."""

import signal
import sys
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError

from fltest._base.errors import plain_message
from fltest.pipeline.launcher import Launcher, describe_status


class Trainer:
    """Runs cells, and stops them on a signal. `errors` says, by folder, how each failed cell's process ended."""

    def __init__(self, *, verbose: bool = False) -> None:
        self.launcher = Launcher()
        self.errors: dict[str, str] = {}
        self.interrupted = False
        self._verbose = verbose

    def train(self, metrics: str, log: str, conda_folder: str | None = None) -> None:
        """Make this metrics.json from the spec.json beside it, or fail the job."""
        folder = Path(metrics).parent
        try:
            status = self.launcher.run(folder, conda_folder)
            reason = describe_status(status, folder)
        except OSError as error:
            status, reason = 1, plain_message(error)
        if self._verbose and Path(log).exists():
            print(f"{log}:\n{Path(log).read_text(errors='replace')}", file=sys.stderr)
        if status:
            self.errors[str(folder)] = reason
            raise WorkflowError(f"the cell failed; see {log}")

    def stop_on_signals(self) -> None:
        """Snakemake waits for running local jobs, and on SIGTERM for cluster jobs; this stops both."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, frame: Any) -> None:
        if not self.interrupted:
            self.interrupted = True
            self.launcher.stop_all()
            raise KeyboardInterrupt
