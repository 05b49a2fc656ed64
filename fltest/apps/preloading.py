"""Whether an app needs torch, which has to be loaded before the app is."""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fltest._base.importing import importing
from fltest._base.sources import packages_named


def uses_torch(files: Iterable[Path]) -> bool:
    """Whether the code among an app's files names it."""
    scripts = (file for file in files if file.suffix == ".py" and file.is_file())
    named = (name for file in scripts for name in packages_named(file.read_bytes()))
    return any(name.startswith(("torch", "lightning", "pytorch_lightning", "transformers")) for name in named)


def preload_torch() -> None:
    """It can be seeded and watched only once it is loaded. If it is missing, the app's own import will say so."""
    with suppress(ImportError), importing():
        importlib.import_module("torch")
