"""The environments that `fltest install` makes, each named after a backend or one release of it."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

from fltest._base.errors import FLTestError
from fltest._base.model import OneOf
from fltest.config.backends import aliases, backends

HOME_VARIABLE = "FLTEST_ENVS"
MARK_FILE = "fltest-requirement.txt"  # written last, so that an interrupted install counts for nothing
_RELEASE = re.compile(r"([\w-]+)==([\w.!+]+)", re.ASCII)


def is_release(text: str) -> bool:
    """Whether this is written as in `flwr==1.12.0`."""
    return _RELEASE.fullmatch(text) is not None


def requirement_of(name: str) -> str:
    """What pip installs for `appfl` or for `flwr==1.12.0`."""
    frameworks = {key: backend for key, backend in backends().items() if backend.framework}
    spellings = aliases() | {str(backend.framework): key for key, backend in reversed(frameworks.items())}
    word, version = name.split("==") if is_release(name) else (name, "")
    try:
        backend = frameworks[OneOf("framework", frameworks, spellings).read(word)]
    except ValueError as error:
        raise FLTestError(str(error)) from None
    if not version and not backend._runs_apart:
        raise FLTestError(
            f"{word} runs in FLTest's own environment: python -m pip install '{backend.requirement}'. "
            f"For another release beside it, write {backend.framework}==VERSION"
        )
    return f"{backend.requirement.partition('==')[0]}=={version}" if version else backend.requirement


def folder_of(name: str) -> Path:
    """Inside the environment whose torch it uses, unless the user says otherwise."""
    home = Path(os.environ.get(HOME_VARIABLE) or Path(sys.prefix, "fltest-envs")).expanduser().absolute()
    return home / re.sub(r"(\[.*])?==", "-", requirement_of(name))


def is_made(name: str) -> bool:
    """Whether that environment is there, whole."""
    return (folder_of(name) / MARK_FILE).exists()


def environment_for(framework: str, python: str | None) -> str | None:
    """The name of the one that runs such a cell, if any does. A backend that has none yet may be installed here."""
    if python:
        return python if is_release(python) else None
    runs_apart = framework in backends() and backends()[framework]._runs_apart
    return framework if runs_apart and is_made(framework) else None


def version_of(framework: str) -> str | None:
    """That of the backend's framework, wherever its cells would run. None if it is not installed."""
    name = environment_for(framework, None)
    places = [str(folder) for folder in folder_of(name).glob("lib/*/site-packages")] if name else []
    distribution = backends()[framework].framework
    found = metadata.distributions(name=distribution, path=[*places, *sys.path]) if distribution else ()
    return next((one.version for one in found), None)
