"""The whole catalogue of causes, as `fltest explain` prints it and as the manual lists it."""

import importlib
from collections.abc import Mapping

from fltest._base.causes import Cause
from fltest.checks import known_causes

_DECLARING = ("judging.outcomes", "records.mishaps", "testing.differential", "testing.metamorphic")


def catalogue() -> Mapping[str, Cause]:
    """Return every cause by its name."""
    for module in _DECLARING:
        importlib.import_module(f"fltest.{module}")
    return known_causes()


def explanation(cause: Cause) -> str:
    """Return one entry, for the terminal."""
    return f"{cause}\n  {cause.means}\n  Why it matters: {cause.matters}\n  How to fix it: {cause.fix}"


def listed() -> list[Cause]:
    """Return the causes in the manual's order, with each family once."""
    return sorted(cause for cause in catalogue().values() if cause.family is None)
