"""A strategy, an attack or a defense as a config names it: `name`, or `{name, params}`."""

import contextlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from fltest._base.hooks import Params
from fltest._base.model import CODE_REFERENCE, Model, Natural, OneOf
from fltest.attacks import ATTACKS
from fltest.defenses import DEFENSES
from fltest.strategies import STRATEGIES, Strategy
from fltest.strategies._formula import Formula


def as_list(value: Any) -> Any:
    """Where a list is expected, one value or none may be written bare."""
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def with_types(value: Any) -> Any:
    """Config values arrive as text, and a user's class has no model to say which are numbers."""
    if isinstance(value, dict):
        return {key: with_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_types(item) for item in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        for number in (int, float):
            with contextlib.suppress(ValueError):
                json.dumps(number(value), allow_nan=False)
                return number(value)
    return value


class Choice(Model):
    """A name from a catalog, with every parameter filled in."""

    catalog: ClassVar[Mapping[str, type[Params]]]

    name: str
    params: dict[str, Any] = Field(default={}, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("params", mode="before")
    @classmethod
    def _complete(cls, params: Any, info: ValidationInfo) -> Any:
        known = cls.catalog.get(info.data.get("name", ""))
        params = {} if params is None else params
        return known.model_validate(params).model_dump(mode="json") if known else with_types(params)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        entry = handler.resolve_ref_schema(handler(schema))
        entry["allOf"] = [
            {
                "if": {"properties": {"name": {"const": name}}},
                "then": {"properties": {"params": params.model_json_schema()}},
            }
            for name, params in cls.catalog.items()
        ]
        return {"anyOf": [entry["properties"]["name"], dict(entry)]}

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(), sort_keys=True))

    def built_in(self) -> Params | None:
        """None for the user's own."""
        return self.catalog[self.name](**self.params) if self.name in self.catalog else None

    def written(self) -> str | dict[str, Any]:
        """The shortest way to say it in a config."""
        known = self.catalog.get(self.name)
        defaults = {key: field.default for key, field in known.model_fields.items()} if known else {}
        params = {k: v for k, v in self.params.items() if k not in defaults or v != defaults[k]}
        entry = {key: value for key, value in {**self.model_dump(mode="json"), "params": params}.items() if value}
        return entry if len(entry) > 1 else self.name


class StrategyChoice(Choice):
    """An aggregation strategy."""

    catalog = STRATEGIES
    name: Annotated[str, OneOf("strategy", STRATEGIES, or_path=CODE_REFERENCE)]

    def definition(self, base_dir: str = "") -> Strategy:
        """The algorithm that the name stands for, with these parameters. A user's formula lies under `base_dir`."""
        if self.name not in STRATEGIES:
            return Formula(reference=self.name, base_dir=base_dir, arguments=self.params)
        return STRATEGIES[self.name](**self.params)


class AttackChoice(Choice):
    """An attack, and the clients that carry it out."""

    catalog = ATTACKS
    name: Annotated[str, OneOf("attack", ATTACKS, or_path=CODE_REFERENCE)]
    target_clients: (
        Annotated[
            tuple[Natural, ...],
            Field(min_length=1),
            BeforeValidator(as_list),
            AfterValidator(lambda clients: tuple(sorted(set(clients)))),
        ]
        | None
    ) = None


class DefenseChoice(Choice):
    """A defense."""

    catalog = DEFENSES
    name: Annotated[str, OneOf("defense", DEFENSES, or_path=CODE_REFERENCE)]
