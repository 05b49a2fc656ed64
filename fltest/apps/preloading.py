"""Whether an app needs torch, which has to be loaded before the app is."""

import importlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def uses_torch(files: Iterable[Path]) -> bool:
    """Whether the code among an app's files names it."""
    scripts = (file for file in files if file.suffix == ".py" and file.is_file())
    return any(re.search(rb"(import|from) +(torch|lightning|transformers)", file.read_bytes()) for file in scripts)


def preload_torch() -> None:
    """It can be seeded and watched only once it is loaded. If it is missing, the app's own import will say so."""
    with suppress(ImportError):
        importlib.import_module("torch")
