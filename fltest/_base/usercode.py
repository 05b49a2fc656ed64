"""A user's `file.py:name` or `package.module:name`: found without running it, or loaded."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from fltest._base.errors import FLTestError
from fltest._base.model import CODE_REFERENCE
from fltest._base.seeds import stable_hash


def is_reference(text: str) -> bool:
    """Whether the text names code, and not a built-in."""
    return re.match(CODE_REFERENCE, text) is not None


def locate(reference: str, base_dir: str) -> Path:
    """The file that a reference names."""
    place = reference.rpartition(":")[0]
    if not place.endswith(".py"):
        file = find_module(place, Path(base_dir), installed=True)
        if file is None:
            raise FLTestError(f"no module '{place}' is installed or lies beside the config")
        return file
    file = Path(base_dir, place)
    if not file.is_file():
        raise FLTestError(f"{place} does not exist (paths are relative to the config)")
    return file


def find_module(dotted: str, folder: Path, *, installed: bool) -> Path | None:
    """Walks the packages by hand, because `find_spec` would run their `__init__`."""
    top, *rest = dotted.split(".")
    found = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    if installed and top and (found is None or found.origin is None):
        found = importlib.util.find_spec(top) or found
    for part in rest:
        places = list(found.submodule_search_locations or []) if found else []
        found = importlib.machinery.PathFinder.find_spec(part, places)
    return Path(found.origin) if found and found.origin and found.origin.endswith(".py") else None


def load(reference: str, base_dir: str) -> Any:
    """Import the file or module, and return what the reference names in it."""
    place, _, name = reference.rpartition(":")
    file = locate(reference, base_dir)
    folder = str(file.parent) if place.endswith(".py") else base_dir
    if folder not in sys.path:
        sys.path.append(folder)
    module = _import_file(file) if place.endswith(".py") else importlib.import_module(place)
    if not hasattr(module, name):
        raise FLTestError(f"{place} defines no '{name}'")
    return getattr(module, name)


def expecting(function: Any, name: str, *arguments: str) -> Any:
    """The user's function, if it takes these arguments. Otherwise the error says which are expected."""
    expected = f"{name} is called as {name.rpartition(':')[2]}({', '.join(arguments)})"
    if not callable(function):
        raise FLTestError(f"{expected}, and is {'missing' if function is None else 'no function'}")
    try:
        signature = inspect.signature(function)
    except ValueError:  # one of torch's own, in C
        return function
    try:
        signature.bind(*arguments)
    except TypeError:
        raise FLTestError(f"{expected}, and it takes ({', '.join(signature.parameters)})") from None
    return function


def load_function(reference: str, base_dir: str, *arguments: str) -> Any:
    """What a reference names, if it takes these arguments."""
    return expecting(load(reference, base_dir), reference, *arguments)


def _import_file(file: Path) -> Any:
    # A name of its own, so that a user's `models.py` or `random.py` collides with nothing.
    name = f"fltest_user_{stable_hash(str(file))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Cached bytecode is keyed on size and whole seconds, so it can outlive a quick edit.
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return sys.modules[name]


def package_path(file: str) -> str:
    """From its package's name on, if the file is an installed one."""
    return file.rpartition("site-packages/")[2]


def describe(error: BaseException, files: list[Path]) -> str:
    """One line for an exception, naming the innermost line in or beside the user's `files`."""
    while error.__cause__ and not isinstance(error, FLTestError):
        error = error.__cause__  # frameworks wrap the cause in "an error was encountered"
    text = str(error) if isinstance(error, FLTestError) else f"{type(error).__name__}: {error}"
    folders = {file.parent for file in files}
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent in folders]
    if own:
        return f"{Path(own[-1].filename).name}, line {own[-1].lineno}: {text}"
    if frames and not isinstance(error, FLTestError):
        return f"{text} (in {package_path(frames[-1].filename)}, line {frames[-1].lineno})"
    return text
