"""What in an interpreter's environment can change a cell's result."""

import contextlib
import functools
import hashlib
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from fltest._base import usercode
from fltest.config.backends import backends, entry_points
from fltest.config.spec import RunSpec, engine_of

PACKAGE = Path(__file__).parents[1]
# Source that every cell runs. Reading configs, checking and reporting are not here, so editing them trains nothing.
SHARED_SOURCES = (
    *(f"{room}/*.py" for room in ("_base", "attacks", "audit", "cell", "defenses", "federation", "frameworks")),
    *(f"{room}/*.py" for room in ("records", "strategies", "tasks", "trace")),
    *(f"config/{name}.py" for name in ("backends", "choices", "datasets", "descriptor", "job", "knobs", "spec")),
)


class Environment(TypedDict):
    """Versions by distribution, and digests of source: "shared", and each backend's by its name."""

    versions: dict[str, str]
    sources: dict[str, str]


def source_digest(*patterns: str, folder: Path = PACKAGE) -> str:
    """Of the files that match in a folder, by default FLTest's own."""
    hasher = hashlib.sha256()
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file()):
        hasher.update(file.read_bytes())
    return hasher.hexdigest()[:16]


def _backend_digest(name: str) -> str:
    """Of the package that holds its descriptor and of the one that holds its adapter, or of a lone module."""
    digests = []
    for reference in (entry_points()[name].value, backends()[name].run):
        file = usercode.locate(reference, "")
        is_in_package = file.with_name("__init__.py").exists()
        digests.append(source_digest("**/*.py" if is_in_package else file.name, folder=file.parent))
    return "".join(digests)


@functools.cache
def installed_versions() -> dict[str, str]:
    """Of every distribution that a cell may use."""
    engines = [engine for backend in backends().values() for engine in backend.engines.values()]
    versions = {}
    for name in dict.fromkeys(["torch", "numpy", "torchvision", *(name for one in engines for name in one.packages)]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_environment() -> Environment:
    """This interpreter's."""
    sources = {"shared": source_digest(*SHARED_SOURCES), **{name: _backend_digest(name) for name in backends()}}
    return {"versions": installed_versions(), "sources": sources}


def sources_used(spec: RunSpec, sources: dict[str, str]) -> list[str]:
    """A backend that the environment does not list, such as a user's file, may use any."""
    return [sources["shared"], sources[spec.framework]] if spec.framework in sources else list(sources.values())


def distributions_used(spec: RunSpec) -> list[str]:
    """The task's, and the backend's on its engine."""
    return ["torch", "numpy", *engine_of(spec).packages, *(["torchvision"] if spec.model_name == "ResNet18" else [])]


def versions_used(spec: RunSpec, versions: dict[str, str]) -> dict[str, str]:
    """Those of `versions` that can change this cell."""
    return {name: versions[name] for name in distributions_used(spec) if name in versions}
