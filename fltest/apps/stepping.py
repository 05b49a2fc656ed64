"""Starting pdb in the app's own code, for `fltest replay --pdb`.

Import this only when it is needed. pdb loads modules named `code` and `cmd`, which would hide an app's own.
"""

import pdb
import sys
from types import FrameType, TracebackType
from typing import Any

from fltest.apps.errors import own_file


def at_next_function(*, is_aggregation: bool) -> None:
    """Stop at the app's next function in this thread, or at a framework's own that aggregates."""

    def wait(frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        is_frameworks = is_aggregation and code.co_name.startswith("aggregate") and "-packages/" in code.co_filename
        if not (is_frameworks or own_file(code.co_filename)):
            return None
        (debugger := pdb.Pdb()).set_trace(frame)
        return debugger.trace_dispatch

    sys.settrace(wait)


class _Returning(pdb.Pdb):
    _has_stopped = False

    def dispatch_line(self, frame: FrameType) -> Any:
        self._has_stopped |= bool(own_file(frame.f_code.co_filename))
        return super().dispatch_line(frame)

    def stop_here(self, frame: FrameType) -> bool:
        return self._has_stopped and super().stop_here(frame)


def at_next_line() -> None:
    """Stop at the next line of the app's own, and not in what runs on the way back there."""
    _Returning().set_trace()


def at_error(stack: TracebackType) -> None:
    """Stop where an error was raised."""
    pdb.post_mortem(stack)
