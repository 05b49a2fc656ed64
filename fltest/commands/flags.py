"""Flags that several commands read."""

from pydantic import ValidationError

from fltest._base.errors import ConfigError
from fltest.config.choices import StrategyChoice
from fltest.config.problems import field_problems
from fltest.config.yamlfile import read_yaml_value


def strategy_flag(text: str) -> StrategyChoice:
    """A name, `{name: …, params: {…}}`, or a user's formula."""
    value = read_yaml_value(text, "--strategy")
    try:
        return StrategyChoice.model_validate(value)
    except ValidationError as error:
        raise ConfigError("--strategy", *field_problems(error, value)) from None
