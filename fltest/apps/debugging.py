"""Inside `fltest replay`: when `breakpoint()` and pdb stop, and when the replay is over. An audit is unaffected."""

import bdb
import functools
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fltest.apps.errors import ON_ERROR, note_error, own_file
from fltest.federation.status import CellStatus
from fltest.records.findings import Stage
from fltest.records.replays import FOCUS_VARIABLE, Focus

BREAKPOINT_VARIABLE = "PYTHONBREAKPOINT"  # Python reads it at each `breakpoint()`
ENDED, QUIT = "ended", "quit"  # files in the scratch folder
_SERVERS_PART: dict[Stage | None, Stage] = {
    "participation": "delivery",
    "delivery": "delivery",
    "evaluation": "evaluation",
}
_EDITORS_FORK = os.fork  # an editor's debugger has replaced it, to follow each child
_USERS_BREAKPOINT = os.environ.get(BREAKPOINT_VARIABLE, "")


@functools.cache
def focus() -> Focus | None:
    """Return the failure that is being replayed, if this is a replay."""
    return Focus.model_validate_json(text) if (text := os.environ.get(FOCUS_VARIABLE)) else None


def recorded(name: str) -> Path | None:
    """Return the file of the replay's inputs that has this name, if there is one."""
    return file if (one := focus()) and one.inputs and (file := one.inputs / name).exists() else None


def attach_editor() -> None:
    """Connect this fork to the debugger of VS Code or PyCharm, if that has started the replay."""
    if focus() and (pydevd := sys.modules.get("pydevd")):
        os.fork = _EDITORS_FORK
        pydevd.settrace_forked()


def allow_breakpoints(*, are_allowed: bool) -> None:
    """Have `breakpoint()` stop in this process, or be passed over."""
    os.environ[BREAKPOINT_VARIABLE] = _USERS_BREAKPOINT if are_allowed else "0"


def _stepping() -> Any:
    return importlib.import_module("fltest.apps.stepping")


def step_in(*, is_aggregation: bool = False) -> None:
    """Under `--pdb`, stop at the app's next function, or at a framework's own that aggregates."""
    if (one := focus()) and one.steps_in:
        one.steps_in = False
        _stepping().at_next_function(is_aggregation=is_aggregation)


def call_alone(work: Callable[..., Any], who: str, *arguments: Any) -> NoReturn:
    """Make the failing call of a client, and end the replay."""
    one = focus()
    assert one
    try:
        logging.disable(logging.NOTSET)
        allow_breakpoints(are_allowed=True)
        step_in()
        work(*arguments)
    except BaseException as error:  # the app's code
        note_error(CellStatus(one.scratch), error, who)
    _end(ENDED)


def note_stage(round: int, stage: Stage) -> None:
    """Hear that the server is about to do this part of a round, which `--pdb` may be waiting for."""
    if (one := focus()) and round == one.round and stage == _SERVERS_PART.get(one.stage, "aggregation"):
        step_in(is_aggregation=stage == "aggregation")


def note_handover(round: int) -> None:
    """Hear that a server's own loop is being given a round's replies. Under `--pdb`, stop at its next line."""
    if (one := focus()) and one.steps_in and round == one.round and one.stage not in _SERVERS_PART:
        one.steps_in = False
        _stepping().at_next_line()


def note_end(round: int, *, is_evaluated: bool) -> None:
    """End the replay if the failure's place has been passed."""
    if one := focus():
        needs_evaluation = one.stage in ("evaluation", "client") and not is_evaluated
        if round > one.round or (round == one.round and not needs_evaluation):
            _end(ENDED)


def _end(how: str) -> NoReturn:
    one = focus()
    assert one
    sys.stdout.flush()
    sys.stderr.flush()
    (one.scratch / how).touch()
    os._exit(0)


def _show(error: BaseException, note: Callable[[], None]) -> None:
    """The supervisor ends all processes once an error is noted, so that comes after the post-mortem."""
    if one := focus():
        if any((one.scratch / how).exists() for how in (ENDED, QUIT)):  # in a client's process, whose end this is
            _end(ENDED)
        if isinstance(error, bdb.BdbQuit) or isinstance(error.__cause__ or error.__context__, bdb.BdbQuit):
            _end(QUIT)
        stack = error.__traceback__
        while stack and not own_file(stack.tb_frame.f_code.co_filename):  # FLTest's frames, which lead to the app's
            stack = stack.tb_next
        traceback.print_exception(type(error), error, stack or error.__traceback__)
        if one.has_post_mortem and error.__traceback__:
            _stepping().at_error(error.__traceback__)
        if isinstance(error, KeyboardInterrupt):
            _end(QUIT)
        note()
        _end(ENDED)


ON_ERROR.append(_show)
