"""A cell's log, which users attach to bug reports and a report quotes."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fltest._base.secrets import masked

LONGEST_LINE = 2**20


def log_to(file: Path) -> None:
    """Send this process's standard output and error to the file."""
    with file.open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


class MaskedOutput:
    """Passes the output of a fork on to this process's own, line by line and without secrets."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._reading, self._writing = os.pipe()
        self._thread = threading.Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def attach(self) -> None:
        """Call this in the fork."""
        os.dup2(self._writing, 1)
        os.dup2(self._writing, 2)

    def close(self) -> None:
        """Wait for the last line. The fork and its descendants must have ended."""
        os.close(self._writing)
        self._thread.join()
        os.close(self._reading)

    def _pass_on(self) -> None:
        rest = b""
        while chunk := os.read(self._reading, 2**16):
            *lines, rest = re.split(rb"(?<=[\r\n])", rest + chunk)
            if len(rest) > LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            self._write(b"".join(lines))
        self._write(rest)

    def _write(self, lines: bytes) -> None:
        text = masked(lines.decode(errors="surrogateescape"), self._secrets)
        with suppress(OSError):  # a full disk is reported by what needs it
            os.write(1, text.encode(errors="surrogateescape"))
