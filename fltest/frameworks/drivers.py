"""A reproducer's half that knows the framework. A backend has one if `reproducer.py` beside its adapter writes it.

That module's `driver(spec, scenario)` returns source that defines `aggregate(model, rounds)`, which gives the last
global model. A model maps names to NumPy arrays, and a round maps each client to its example count and its model, or
to None if it fails.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fltest._base import usercode
from fltest.config.spec import RunSpec
from fltest.frameworks.support import implementation_arguments


class Driver(NamedTuple):
    """Lines that import, and the function."""

    imports: list[str]
    function: str


class Code(str):
    """Source that stands as it is among a call's arguments."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, /, *arguments: Any, **keywords: Any) -> Code:
    """The source of a call."""
    return Code(f"{function}({', '.join([*map(repr, arguments), *(f'{k}={v!r}' for k, v in keywords.items())])})")


def tailored(driver: Driver, **wanted: bool) -> Driver:
    """A line that ends in `#? name` stays only if that is wanted, which keeps a script short."""

    def kept(lines: Iterable[str]) -> list[str]:
        parts = (line.partition("  #? ") for line in lines)
        return [code for code, _, name in parts if not name or wanted[name]]

    return Driver(kept(driver.imports), "\n".join(kept(driver.function.split("\n"))))


def implementation_call(spec: RunSpec, offered: dict[str, Any]) -> tuple[list[str], Code]:
    """The lines that import the user's strategy, and the call that builds it."""
    assert spec.implementation is not None
    place, _, name = spec.implementation.rpartition(":")
    file = usercode.locate(spec.implementation, spec.base_dir)
    if place.endswith(".py"):
        lines = [
            "import runpy",
            f"sys.path.append({str(file.parent)!r})",
            f"Yours = runpy.run_path({str(file)!r})[{name!r}]",
        ]
    else:
        lines = [f"sys.path.append({spec.base_dir!r})", f"from {place} import {name} as Yours"]
    return lines, call("Yours", **implementation_arguments(spec, offered))
