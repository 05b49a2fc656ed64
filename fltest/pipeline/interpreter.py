"""The command that starts a cell in a new interpreter."""

import importlib.util
import json
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from fltest.cell.environment import PACKAGE
from fltest.config.spec import RunSpec

# What a cell imports beside NumPy, with what that imports.
APP_CELL_NEEDS = (
    "psutil",
    "safetensors",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
    "typing_extensions",
)


def _place(module: str) -> str:
    found = importlib.util.find_spec(module)
    assert found and found.origin
    return str(Path(found.origin).parent) if found.submodule_search_locations else found.origin


def cell_command(spec: RunSpec) -> list[str]:
    """An app's own environment needs no FLTest: this one is linked in."""
    if not spec.python:
        return [sys.executable, "-P", "-m", "fltest.cell"]
    # Not resolved: an environment's python is a link, and its own path is what selects the environment.
    python = Path(os.path.normpath(Path(spec.base_dir, Path(spec.python).expanduser())))
    python = python / "bin" / "python" if python.is_dir() else python
    if not spec.app:
        return [str(python), "-P", "-m", "fltest.cell"]
    distribution: Any = metadata.distribution("fltest")  # its folder holds the backends' entry points
    places = [[str(PACKAGE), str(distribution._path)], list(map(_place, APP_CELL_NEEDS))]
    return [str(python), "-P", str(PACKAGE / "cell" / "guest.py"), json.dumps(places)]
