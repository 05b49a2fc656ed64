"""Finding the environment variables that a user's code reads.

No system call shows that. A cell's own process notes each one that is asked for by name, and the code's files are
searched for those that another process or a library reads on its behalf.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from fltest._base.sources import is_installed
from fltest.cell.environment import PACKAGE

LARGEST_SOURCE = 2**20
_NOTES = "variables"  # in the scratch folder
_STANDARD = f"{sysconfig.get_path('stdlib')}/"
_SOURCES = (".py", ".sh", ".bash", ".r", ".yaml", ".yml", ".toml", ".conf", ".cfg", ".ini", ".env", "")
_MENTIONS = re.compile(
    r"""["']([A-Z][A-Z\d_]+)["'{%]|(?:\$\{?|\benv:)(\w+)|(?:environ|getenv|env_prefix)(?:\.get)?\W{1,4}f?["'](\w+)"""
)
_FIELDS = re.compile(r"^ +(\w+) *:", re.MULTILINE)  # pydantic fills a class of settings from the environment
_AT_HOME = re.compile(r"""\.home\(\)|["']~/""")


def note_variables(scratch: Path) -> None:
    """Make this process and its forks note each variable that the user's own code asks for."""
    kind: Any = type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    listed: dict[Any, Any] = {}  # a copy of the whole environment asks for these very objects, and uses few of them
    noted: set[str] = set()

    def iterating(environment: Any) -> Iterator[Any]:
        for name in iterate(environment):
            listed[name] = name
            yield name

    def getting(environment: Any, name: Any) -> Any:
        if name not in noted and listed.get(name) is not name and _is_users(sys._getframe(1)):
            noted.add(name)
            with suppress(OSError), (scratch / _NOTES).open("ab") as notes:
                notes.write(os.fsencode(name) + b"\n")
        return get(environment, name)

    kind.__getitem__, kind.__iter__ = getting, iterating


def _is_users(frame: FrameType) -> bool:
    """The standard library reads for whoever calls it, as in `os.getenv` and `expandvars`."""
    while frame.f_code.co_filename.startswith(("<frozen", _STANDARD)) and frame.f_back:
        if "-packages/" in frame.f_code.co_filename:
            break
        frame = frame.f_back
    return not (is_installed(frame.f_code.co_filename) or frame.f_code.co_filename.startswith(f"{PACKAGE}/"))


def variables_read(scratch: Path, files: Iterable[Path]) -> set[str]:
    """Return the names that were noted, and those that the code among these files mentions."""
    names: set[str] = set()
    with suppress(OSError):
        names.update(os.fsdecode((scratch / _NOTES).read_bytes()).splitlines())
    for file in files:
        with suppress(OSError, UnicodeError):
            if file.suffix.lower() in _SOURCES and file.stat().st_size <= LARGEST_SOURCE:
                text = file.read_text("utf-8")
                names.update(map("".join, _MENTIONS.findall(text)))
                names.update(_FIELDS.findall(text) if "BaseSettings" in text else ())
                names.update(["HOME"] if _AT_HOME.search(text) else ())
    return names
