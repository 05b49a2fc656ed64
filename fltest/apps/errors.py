"""Finding the app's own file and line: in a crash, in a hang, or at this moment."""

import faulthandler
import functools
import inspect
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from fltest._base.errors import CannotRunError, FLTestError
from fltest._base.sources import is_installed
from fltest.federation.status import CellStatus
from fltest.isolation.network import is_cut_off

APP_VARIABLE = "FLTEST_APP"  # the app's folder, for all processes of its cell
STACKS_FILE = "stacks.txt"
MISSING_PACKAGE = "install it, or name the app's own environment with --python (`python:` in a config)"
CUT_ON_PURPOSE = "FLTest cut the connection on purpose, so that its made-up inputs reach no service"
ON_ERROR: list[Callable[[BaseException, Callable[[], None]], None]] = []  # each gets an error, and what notes it
_NO_CONNECTION = re.compile(
    r"Network is unreachable|endpoint is not connected|in name resolution|Name or service not known|BrokenProcessPool"
)
_JOB_FILE = re.compile(r"/(?:job|workspace)/.*?/custom/(.+)$")  # NVFlare runs a copy of a job's code
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')
_FLTEST = f"{Path(__file__).parents[1]}/"
_HOOKS = (f"{_FLTEST}apps/hooks/", f"{_FLTEST}apps/loops/")
# The names under which a hook calls what the app has asked for. An error on such a line is the app's own.
_PASSES_ON = re.compile(r"(?<![\w.])(original|method|function|func|build|iterate|fetch|get|copy|data\.__set__)\(")
# NVFlare reports a failed import under several types of its own, and often only in its log.
_LACKS_PACKAGE = re.compile(
    r"No module named '[^']+'|cannot import name .* \(.*-packages/.*\)|\w*OptionalImportError.*"
    r"|\w+Error: .*(is not installed|pip3? install).*"
)


def own_file(path: str) -> str | None:
    """The path as the user knows it, if the file is the app's."""
    if "-packages/" in path or path.startswith(_FLTEST) or is_installed(path):
        return None
    if (folder := os.environ.get(APP_VARIABLE)) and path.startswith(f"{folder}/"):
        return path.removeprefix(f"{folder}/")
    return found[1] if (found := _JOB_FILE.search(path)) else None


def place_of(code: Any) -> str:
    """A function's or a class's name, after its file if that is the app's."""
    code = inspect.unwrap(getattr(code, "func", code))
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    name = code.__qualname__.rpartition("<locals>.")[2]
    with suppress(TypeError, OSError):
        if file := own_file(inspect.getfile(code)):
            return f"{file}, {name}"
    return name


own_file_of_code = functools.cache(own_file)  # hooks ask at each batch


def own_frames() -> Iterator[tuple[FrameType, str]]:
    """Yield the app's running frames with their files, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if file := own_file_of_code(frame.f_code.co_filename):
            yield frame, file


def _line(file: str | None, line: object, function: str) -> str:
    return f"{file}, line {line}" + ("" if function == "<module>" else f", in {function}")


def current_place() -> str | None:
    """Return the app's innermost line that is running."""
    for frame, file in own_frames():
        names = [name for name in frame.f_code.co_qualname.split(".") if name[0] != "<"]  # not a comprehension's
        return _line(file, frame.f_lineno, names[-1] if names else "<module>")
    return None


def current_words() -> str:
    """Return the names of the app's running functions and of their variables. A term of a loss ends in `=term`."""
    words = []
    for frame, _ in own_frames():
        words.append(frame.f_code.co_qualname)
        for name, value in frame.f_locals.items():
            is_term = type(value).__name__ == "Tensor" and value.ndim == 0 and value.is_floating_point()
            words += [] if callable(value) else [name + "=term" * is_term]
    return " ".join(words)


def own_lines(stack: str) -> list[str]:
    """The app's frames in a printed traceback, in its order."""
    return [_line(own_file(path), line, function) for path, line, function in _FRAME.findall(stack) if own_file(path)]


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
    if _lacks_package(error):
        text += f"; {MISSING_PACKAGE}"
    if _asks_for_input(error):
        text += "; it asks at a prompt, so pipe the answers into fltest, as in `echo yes | fltest audit …`"
    if is_cut_off() and _NO_CONNECTION.search("".join(traceback.format_exception(error))):
        text += f"; {CUT_ON_PURPOSE}"
    if frame := _frame_of_fltest(error):
        return f"FLTest itself failed, in {frame.filename.removeprefix(_FLTEST)}, line {frame.lineno}: {text}"
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    if innermost and innermost[0].filename.startswith(_FLTEST):
        text += f" (in FLTest's own {Path(innermost[0].filename).name}, line {innermost[0].lineno})"
    return ": ".join([*lines[-1:], text])


def _frame_of_fltest(error: BaseException) -> traceback.FrameSummary | None:
    """Return where FLTest's own judging or hooks have raised the error, unless the user's code is further inside."""
    frames = [
        one
        for one in traceback.extract_tb(error.__traceback__)
        if not is_installed(one.filename) or one.filename.startswith(_FLTEST)
    ]
    if not frames or not frames[-1].filename.startswith(_FLTEST) or isinstance(error, FLTestError | OSError):
        return None
    is_judging = any(one.filename.startswith(f"{_FLTEST}judging/") for one in frames)
    last_of_app = max((at for at, one in enumerate(frames) if not one.filename.startswith(_FLTEST)), default=None)
    is_hooked = last_of_app is not None and any(one.filename.startswith(_HOOKS) for one in frames[last_of_app:])
    is_of_hook = is_hooked and isinstance(error, Exception) and not _PASSES_ON.search(frames[-1].line or "")
    return frames[-1] if is_judging or is_of_hook else None


def _lacks_package(error: BaseException | None) -> bool:
    if error is None or isinstance(error, FLTestError):
        return False
    is_own = isinstance(error, ModuleNotFoundError) or _LACKS_PACKAGE.search(f"{type(error).__name__}: {error}")
    return bool(is_own) or _lacks_package(error.__cause__)


def _asks_for_input(error: BaseException) -> bool:
    return isinstance(error, EOFError) and error.args == ("EOF when reading a line",)


def note_error(status: CellStatus, error: BaseException, who: str = "") -> None:
    """End the cell with this exception. `who` is the client that raised it, if one did."""
    cannot_run = getattr(error, "cannot_run", False) or _lacks_package(error) or _asks_for_input(error)
    cannot_run = cannot_run or _frame_of_fltest(error) is not None
    message = ": ".join(filter(None, [who, describe_error(error)]))
    note = functools.partial(status.add_error, message, cannot_run=cannot_run)
    for listener in ON_ERROR:
        listener(error, note)
    note()


def last_logged_error(logs: Iterable[Path]) -> FLTestError | None:
    """Find a crash that a framework only logged: the last with a line of the app's, or else a missing package."""
    texts = [log.read_text("utf-8", "replace") for log in logs]
    for block in (block for text in texts for block in reversed(text.split("Traceback (most recent call last)")[1:])):
        if (lines := own_lines(block)) and (error := re.search(r"\b\w*(Error|Exception)\b: .*", block)):
            if _LACKS_PACKAGE.search(error[0]):
                return CannotRunError(f"{lines[-1]}: {error[0]}; {MISSING_PACKAGE}")
            return FLTestError(f"{lines[-1]}: {error[0]}")
    lacking = next(filter(None, map(_LACKS_PACKAGE.search, texts)), None)
    return CannotRunError(f"{lacking[0]}; {MISSING_PACKAGE}") if lacking else None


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
