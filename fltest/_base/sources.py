"""Which files a user's code is made of, read from its imports without running it."""

import ast
import codecs
import hashlib
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fltest._base.errors import FLTestError
from fltest._base.usercode import find_module, locate

_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w.]+[\w., \t]*))", re.MULTILINE)


class Sources(NamedTuple):
    """The user's own files, and the installed packages that they import."""

    files: list[Path]
    packages: set[str]


def content_digest(content: bytes) -> str:
    """Return what `file_digest` gives for a file with this content."""
    return hashlib.sha256(content).hexdigest()[:16]


def file_digest(file: str | Path) -> str:
    """A short hash of a file's content, or "" if it is gone."""
    try:
        with Path(file).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:16]
    except FileNotFoundError:
        return ""


@cache
def _library_folders() -> tuple[str, ...]:
    # An environment of `fltest install` also has another one's packages on its path.
    shared = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), *shared)
    return tuple(f"{folder}/" for folder in folders)


def is_installed(file: str | Path) -> bool:
    """Whether an installer put the file there, so that a version stands for it. Not so in an editable install."""
    return str(file).startswith(_library_folders())


def own_package(reference: str) -> str | None:
    """The top-level package of a `package.module:name`."""
    place = reference.rpartition(":")[0]
    return None if place.endswith(".py") else place.partition(".")[0]


def sources_of(reference: str, base_dir: str, known: Collection[str] = ()) -> Sources:
    """The file named and all that it imports, directly or not. `known` packages are fingerprinted elsewhere."""
    first, own = locate(reference, base_dir), own_package(reference)
    folder = Path(base_dir) if own else first.parent
    sources = Sources([first], set())

    def add(dotted: str, start: Path, *, installed: bool) -> None:
        parts = dotted.split(".")
        # Importing a module runs each package above it.
        for file in (
            find_module(".".join(parts[:end]), start, installed=installed) for end in range(1, len(parts) + 1)
        ):
            if file and installed and parts[0] != own and is_installed(file):
                sources.packages.add(parts[0])
            elif file and file not in sources.files:
                sources.files.append(file)

    if own and own not in known:
        add(reference.rpartition(":")[0], folder, installed=True)
    for file in sources.files:
        for level, dotted in _imports(file):
            top = dotted.partition(".")[0]
            if level:
                add(dotted, file.parents[min(level, len(file.parents)) - 1], installed=False)
            elif top not in sys.stdlib_module_names and top not in known:
                add(dotted, folder, installed=True)
    return sources


def own_imports(script: Path, folders: Collection[Path]) -> list[Path]:
    """Return a script and the modules under these folders that it imports, directly or not. None need be valid."""
    files = [script]
    for file in files:
        with suppress(FLTestError, ValueError):
            for level, dotted in _imports(file):
                for start in [file.parents[min(level, len(file.parents)) - 1]] if level else folders:
                    found = find_module(dotted, start, installed=False) or find_module(
                        dotted.rpartition(".")[0] or dotted, start, installed=False
                    )
                    files += [found] if found and found not in files else []
    return files


def packages_named(source: bytes) -> set[str]:
    """Return the top-level packages that some code imports, also where it is not valid Python."""
    named = (b"".join(found) for found in _IMPORT.findall(source.removeprefix(codecs.BOM_UTF8)))
    return {name.decode() for names in named for name in re.findall(rb"(?:^|,)\s*(\w+)", names)}


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, with its number of leading dots."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise FLTestError(f"{file.name}, line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, [node.module, alias.name]))) for alias in node.names)
