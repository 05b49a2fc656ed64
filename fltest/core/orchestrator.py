"""Expanding a config into its runs."""

from fltest.config.expansion import expand_run_specs
from fltest.config.spec import RunSpec

__all__ = ["RunSpec", "expand_run_specs"]
