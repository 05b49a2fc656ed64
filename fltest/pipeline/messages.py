"""Speaking to the user from inside Snakemake, whose own standard error may go to a log."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fltest._base.errors import CANNOT_RUN, FLTestError, plain_message


class Messages:
    """Writes to that file descriptor, or to standard error."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._stream = sys.stderr if descriptor is None else os.fdopen(descriptor, "w", errors="replace")

    def say(self, text: str) -> None:
        """Write one line."""
        print(text, file=self._stream, flush=True)

    @contextmanager
    def ending_on_user_errors(self) -> Iterator[None]:
        """Snakemake would wrap the error in a traceback, and exit 1."""
        try:
            yield
        except (FLTestError, OSError) as error:
            self.say(plain_message(error))
            os._exit(CANNOT_RUN)
