"""The shape of a config file, made from the knobs."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, WrapValidator, create_model, model_validator

from fltest._base.model import CODE_REFERENCE, Model, NonNegative
from fltest.config.backends import REFERENCE
from fltest.config.checks import Framework, Fuzz, Testing
from fltest.config.choices import as_list
from fltest.config.knobs import DEFAULTS, FUZZABLE_KNOBS, KNOBS, Knobs, knob_type, written

# Keys of the earlier tool that are accepted and change nothing here, with the reason.
IGNORED_KEYS = {
    "deterministic": "every run is seeded",
    "total_cpus": "use --cores",
    "total_gpus": "use device",
    "model_cache_path": "initial weights are derived from the seed",
    "fw_cache_path": "results are cached under results/",
}


def _one_or_several(value: Any, validate_list: Any) -> Any:
    if not isinstance(value, list):
        return validate_list([value])[0]
    if not value:
        raise ValueError("the list is empty; give at least one value")
    return list(dict.fromkeys(validate_list(value)))


def _fuzzable(kind: Any) -> Any:
    several = Annotated[list[kind], Field(min_length=1)]
    return Annotated[list[kind], WrapValidator(_one_or_several, json_schema_input_type=kind | several)]


def _file_name(name: str) -> str:
    if re.search(r"[/\\\x00-\x1f]", name) or name.strip() in ("", ".", "..") or len(name.encode()) > 200:
        raise ValueError("it names files in the output folder: use up to 200 bytes, with no / or \\")
    return name


if TYPE_CHECKING:
    _FuzzedKnobs = Model
else:
    _FuzzedKnobs = create_model(
        "_FuzzedKnobs",
        __base__=Model,
        **{
            name: (
                _fuzzable(knob_type(name)) if knob.fuzz else knob_type(name),
                Field(DEFAULTS[name], description=knob.help),
            )
            for name, knob in KNOBS.items()
        },
    )


class Run(Knobs):
    """An entry of `runs:`. The knobs that it sets override the config's."""

    framework: Framework = REFERENCE
    name: Annotated[str, Field(min_length=1)] | None = None
    python: str | None = None
    implementation: Annotated[str, Field(pattern=CODE_REFERENCE)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_framework(cls, data: Any) -> Any:
        return {"framework": data} if isinstance(data, str) else data

    def overrides(self) -> dict[str, Any]:
        """The knobs that this entry sets."""
        return {name: getattr(self, name) for name in KNOBS if name in self.model_fields_set}


class Config(_FuzzedKnobs):
    """A validated config. A fuzzable knob holds one value or a list, as it was written."""

    name: Annotated[str, AfterValidator(_file_name), Field(description="names the reports")] = "fltest_run"
    runs: Annotated[list[Run], Field(min_length=1), BeforeValidator(as_list)] = [Run()]
    fuzz: Fuzz = Fuzz()
    testing: Testing = Testing()
    deterministic: bool | None = None
    total_cpus: NonNegative | None = None
    total_gpus: NonNegative | None = None
    model_cache_path: str | None = None
    fw_cache_path: str | None = None

    _source: Path = PrivateAttr(Path("config"))
    _base_dir: str = PrivateAttr("")


def axes(config: Config) -> dict[str, list[Any]]:
    """The knobs that are written as lists."""
    values = {name: getattr(config, name) for name in FUZZABLE_KNOBS}
    return {name: value for name, value in values.items() if isinstance(value, list)}


def first_values(config: Config) -> dict[str, Any]:
    """The knobs that the config sets at its top level, each list collapsed to its first value."""
    chosen = {name: getattr(config, name) for name in KNOBS if name in config.model_fields_set}
    return chosen | {name: values[0] for name, values in axes(config).items()}


def notices(config: Config) -> list[str]:
    """Lines on keys that are accepted and have no effect."""
    ignored = [f"{key} ({why})" for key, why in IGNORED_KEYS.items() if key in config.model_fields_set]
    return [f"no effect here: {', '.join(ignored)}"] if ignored else []


def json_schema() -> dict[str, Any]:
    """The config's JSON Schema."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}


def written_run(run: Run) -> dict[str, Any]:
    """An entry of `runs:` as plain data."""
    own = {key: getattr(run, key) for key in ("framework", "name", "python", "implementation") if getattr(run, key)}
    return own | {name: written(value) for name, value in run.overrides().items()}
