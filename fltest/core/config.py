"""Reading a config."""

from fltest._base.errors import ConfigError
from fltest.config.knobs import FUZZABLE_KNOBS
from fltest.config.loading import load_config

__all__ = ["FUZZABLE_KNOBS", "ConfigError", "load_config"]
