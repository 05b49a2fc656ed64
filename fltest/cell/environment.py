"""What in an interpreter's environment can change a cell's result."""

import contextlib
import functools
import hashlib
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from fltest.config.backends import BACKENDS
from fltest.config.spec import RunSpec

PACKAGE = Path(__file__).parents[1]
DISTRIBUTIONS = ("torch", "numpy", "torchvision", "flwr", "ray", "nvflare")
# Source that a cell runs. Reading configs, checking and reporting are not here, so editing them trains nothing.
SOURCES = {
    "shared": (
        "_base/*.py",
        "attacks/*.py",
        "audit/*.py",
        "cell/*.py",
        "config/backends.py",
        "config/choices.py",
        "config/datasets.py",
        "config/job.py",
        "config/knobs.py",
        "config/spec.py",
        "defenses/*.py",
        "federation/*.py",
        "frameworks/*.py",
        "records/*.py",
        "strategies/*.py",
        "tasks/*.py",
        "trace/*.py",
    ),
    "flwr": ("frameworks/flower/*.py",),
    "nvflare": ("frameworks/nvflare/*.py",),
}


class Environment(TypedDict):
    versions: dict[str, str]
    sources: dict[str, str]


def source_digest(*patterns: str) -> str:
    hasher = hashlib.sha256()
    for file in sorted(file for pattern in patterns for file in PACKAGE.glob(pattern) if file.is_file()):
        hasher.update(file.read_bytes())
    return hasher.hexdigest()[:16]


@functools.cache
def installed_versions() -> dict[str, str]:
    versions = {}
    for name in DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_environment() -> Environment:
    sources = {part: source_digest(*patterns) for part, patterns in SOURCES.items()}
    return {"versions": installed_versions(), "sources": sources}


def frameworks_used(spec: RunSpec) -> list[str]:
    """A user's backend may use any."""
    if spec.framework not in BACKENDS:
        return ["flwr", "nvflare"]
    distribution = BACKENDS[spec.framework].distribution
    return [distribution] if distribution else []


def distributions_used(spec: RunSpec) -> list[str]:
    names = ["torch", "numpy", *frameworks_used(spec)]
    if "flwr" in names and spec.engine == "simulator":
        names.append("ray")
    return [*names, "torchvision"] if spec.model_name == "ResNet18" else names


def versions_used(spec: RunSpec, versions: dict[str, str]) -> dict[str, str]:
    return {name: versions[name] for name in distributions_used(spec) if name in versions}
