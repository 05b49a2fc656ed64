"""Finding the app's own file and line in a crash or a hang."""

import faulthandler
import inspect
import os
import re
import signal
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fltest._base.errors import FLTestError
from fltest.federation.status import CellStatus

COPY_FOLDER = "app-copy"  # in the scratch folder; the app lies two folders below it
STACKS_FILE = "stacks.txt"
MISSING_PACKAGE = "install it, or name the app's own environment with --python (`python:` in a config)"
# NVFlare runs a job's code from a folder named `custom` in its workspace.
_OWN_FILE = re.compile(rf"/(?:{COPY_FOLDER}(?:/[^/]+){{3}}|(?:job|workspace)/.*?/custom)/(.+)$")
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')


def own_file(path: str) -> str | None:
    """The path as the user knows it, if the file is the app's."""
    found = _OWN_FILE.search(path)
    return found[1] if found and "-packages/" not in found[1] else None


def place_of(code: Any) -> str:
    """A function's or a class's name, after its file if that is the app's."""
    code = inspect.unwrap(getattr(code, "func", code))
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    name = code.__qualname__.rpartition("<locals>.")[2]
    with suppress(TypeError, OSError):
        if file := own_file(inspect.getfile(code)):
            return f"{file}, {name}"
    return name


def own_lines(stack: str) -> list[str]:
    """The app's frames in a printed traceback, in its order."""
    return [
        f"{own_file(path)}, line {line}" + ("" if function == "<module>" else f", in {function}")
        for path, line, function in _FRAME.findall(stack)
        if own_file(path)
    ]


def describe_error(error: BaseException) -> str:
    """One line for an exception, with the innermost line of the app's own."""
    if isinstance(error, FLTestError):
        return str(error)
    lines = own_lines("".join(traceback.format_tb(error.__traceback__)))
    if not lines and (cause := error.__cause__ or error.__context__):
        return describe_error(cause)  # frameworks wrap it
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and (file := own_file(error.filename or "")):
        lines, text = [f"{file}, line {error.lineno}"], f"SyntaxError: {error.msg}"
    if isinstance(error, ModuleNotFoundError):
        text += f"; {MISSING_PACKAGE}"
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    if innermost and Path(innermost[0].filename).is_relative_to(Path(__file__).parents[1]):
        text += f" (in FLTest's own {Path(innermost[0].filename).name}, line {innermost[0].lineno})"
    return ": ".join([*lines[-1:], text])


def last_logged_error(logs: Iterable[Path]) -> str | None:
    """From the last traceback that has a line of the app's, for a crash that a framework only logged."""
    for log in logs:
        for block in reversed(log.read_text("utf-8", "replace").split("Traceback (most recent call last)")[1:]):
            if (lines := own_lines(block)) and (error := re.search(r"\b\w*(Error|Exception)\b: .*", block)):
                missing = f"; {MISSING_PACKAGE}" if error[0].startswith("ModuleNotFoundError") else ""
                return f"{lines[-1]}: {error[0]}{missing}"
    return None


def allow_stack_dumps(scratch: Path) -> None:
    """Make this process write its stacks when it crashes or is asked to."""
    file = os.open(scratch / STACKS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(file)
    faulthandler.register(signal.SIGUSR2, file)


def ask_for_stacks(status: CellStatus, worker: int) -> None:
    """Of a busy client, or else of the server. The processes are about to be ended."""
    with suppress(psutil.Error, OSError):
        busy = [marker[0] for marker in status.busy_clients()[:1]]
        for process in busy or [*(child.pid for child in psutil.Process(worker).children()), worker]:
            os.kill(process, signal.SIGUSR2)
            time.sleep(0.3)


def dumped_line(scratch: Path) -> str | None:
    """The app's innermost line in the stacks that were written, if any."""
    file = scratch / STACKS_FILE
    return next(iter(own_lines(file.read_text("utf-8", "replace"))), None) if file.exists() else None
