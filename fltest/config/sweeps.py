"""The points of a metamorphic relation: ordinary specs that differ in one parameter."""

import itertools
from dataclasses import dataclass
from typing import Any

from fltest._base.errors import FLTestError
from fltest._base.model import suggest
from fltest._base.secrets import shown_value
from fltest.config.apps import RUN_CONFIG
from fltest.config.checks import Relation
from fltest.config.choices import with_types
from fltest.config.knobs import DEFAULTS, KNOBS, Knobs, written
from fltest.config.metrics import missing_metric
from fltest.config.resolve import build_spec, clashes, named_runs
from fltest.config.schema import Config, first_values
from fltest.config.spec import RunSpec


@dataclass(frozen=True)
class Sweep:
    """One relation on one run: a spec for each value."""

    relation: Relation
    values: list[Any]
    specs: list[RunSpec]


def sweeps_of(config: Config, relation: Relation) -> list[Sweep]:
    """The relation's sweep on the first run, or on each."""
    sweeps = []
    for name, run in named_runs(config)[: None if relation.frameworks == "all" else 1]:
        knobs = first_values(config) | run.overrides()
        points: dict[Any, RunSpec] = {}
        for text in relation.values:
            value, change = _change(knobs, relation.swept, text)
            points[value] = build_spec(config, name, run, knobs | change)
            if reason := next(clashes(points[value]), None):
                raise FLTestError(f"at {relation.swept} = {text}, {reason}")
        values = list(points)
        if len(values) < 2:
            raise FLTestError("values: give at least two different ones")
        for first, second in itertools.combinations(values, 2):
            if points[first].run_id == points[second].run_id:
                raise FLTestError(
                    f"values: {written(first)} and {written(second)} give the same cell, "
                    f"as {relation.swept} has no effect on the run {name}"
                )
        if reason := next(filter(None, (missing_metric(spec, relation.metric) for spec in points.values())), None):
            raise FLTestError(f"metric: {reason}")
        if all(isinstance(value, int | float) for value in values):
            values.sort()  # a relation says what happens as the parameter grows
        sweeps.append(Sweep(relation, written(values), [points[value] for value in values]))
    return sweeps


def _change(knobs: dict[str, Any], parameter: str, text: Any) -> tuple[Any, dict[str, Any]]:
    """The value as the schema reads it, and the knob that holds it."""
    if parameter in KNOBS:
        value = getattr(Knobs.model_validate({parameter: text}), parameter)
        return value, {parameter: value}
    if parameter.startswith(RUN_CONFIG):
        value = with_types(text)
        if mask := shown_value(parameter, text):
            return mask, {parameter: str(text)}
        return value if isinstance(value, int | float) else str(text), {parameter: str(text)}
    owner, _, name = parameter.partition(".")
    key = {"attack": "attacks", "defense": "defenses", "strategy": "strategy"}.get(owner)
    if key is None or not name:
        known = [*KNOBS, "attack.<name>", "defense.<name>", "strategy.<name>", f"{RUN_CONFIG}<name>"]
        raise FLTestError(f"parameter: unknown '{parameter}'; {suggest(parameter, known)}")
    current = knobs.get(key, DEFAULTS[key])
    if not current:
        raise FLTestError(f"parameter: {parameter} names the first entry of {key}, and there is none")
    first = current if key == "strategy" else current[0]
    changed = type(first).model_validate({**first.model_dump(), "params": {**first.params, name: text}})
    value = changed.params[name]
    hashable = value if isinstance(value, int | float | str | None) else str(value)
    return hashable, {key: changed if key == "strategy" else (changed, *current[1:])}
