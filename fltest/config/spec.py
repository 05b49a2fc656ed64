"""One cell of the grid, and its identity."""

from functools import cached_property
from typing import Any

from fltest._base import usercode
from fltest._base.seeds import stable_hash
from fltest.config.backends import BACKENDS, is_built_in
from fltest.config.knobs import DEFAULTS, KNOBS, Knobs, written


class RunSpec(Knobs):
    """Everything about one run: flat and immutable."""

    framework: str
    run_name: str
    python: str | None = None
    implementation: str | None = None
    channels: int
    num_classes: int
    base_dir: str  # the config's folder: where its relative paths start

    @cached_property
    def run_id(self) -> str:
        """The same on every machine, and for specs that differ only in what has no effect."""
        cell = self._identity("cell")
        return stable_hash([self.logical_key, self.framework, self.python, self.implementation, cell])

    @cached_property
    def logical_key(self) -> str:
        """Shared by the runs that should agree: the spec without what names the implementation."""
        return stable_hash(self._identity("experiment"))

    def _identity(self, scope: str) -> dict[str, Any]:
        # Defaults are left out, so that a knob added later changes no id.
        values = self.__dict__
        return {
            name: written(values[name])
            for name, knob in KNOBS.items()
            if knob.scope == scope and values[name] != DEFAULTS[name] and knob.matters(self)
        }


def effective_settings(spec: RunSpec) -> dict[str, Any]:
    """The knobs that shape the result, as plain data."""
    return {
        name: written(getattr(spec, name))
        for name, knob in KNOBS.items()
        if knob.scope != "machine" and knob.matters(spec)
    }


def code_references(spec: RunSpec) -> list[str]:
    names = [spec.framework, spec.model_name, spec.implementation or ""]
    names += [entry.name for entry in (*spec.attacks, *spec.defenses)]
    return [name for name in names if usercode.is_reference(name)]


def uses_simulator(spec: RunSpec) -> bool:
    return spec.engine == "simulator" and spec.framework != "reference"


def aggregation_source(spec: RunSpec) -> str:
    """Whose code aggregates: "built-in" alone is a test of the framework's algorithm."""
    if spec.implementation or spec.framework not in BACKENDS:
        return "user"
    if spec.framework == "reference":
        return "formula"
    return "built-in" if is_built_in(spec.framework, spec.strategy) else "supplied"
