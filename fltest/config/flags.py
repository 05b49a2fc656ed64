"""The `--strategy` of an audit or a hunt."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fltest._base.errors import ConfigError
from fltest.config.choices import StrategyChoice
from fltest.config.problems import field_problems
from fltest.config.yamlfile import read_yaml_value

Written = str | Mapping[str, Any]


def value_of_flag(written: Written) -> Any:
    """Return a strategy as a config would hold it. Text is read as YAML, as it is on the command line."""
    return read_yaml_value(written, "--strategy") if isinstance(written, str) else dict(written)


def strategy_flag(written: Written) -> StrategyChoice:
    """Read a name, `{name: …, params: {…}}`, or a user's formula."""
    value = value_of_flag(written)
    try:
        return StrategyChoice.model_validate(value)
    except ValidationError as error:
        raise ConfigError("--strategy", *field_problems(error, value)) from None
