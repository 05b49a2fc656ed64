"""Expanding a config into its runs."""

from fltest.core.resolve import build_spec, named_runs
from fltest.core.sampling import Space
from fltest.core.schema import Config
from fltest.core.spec import RunSpec

__all__ = ["RunSpec", "expand_run_specs"]


def expand_run_specs(config: Config) -> list[RunSpec]:
    """One spec for each combination of the lists (or each sampled one) and each entry of `runs:`."""
    return specs_in(Space(config))


def specs_in(space: Space) -> list[RunSpec]:
    runs = [(name, run, run.overrides()) for name, run in named_runs(space.config)]
    return [
        build_spec(space.config, name, run, knobs | overrides)
        for knobs in map(space.knobs, space.rows)
        for name, run, overrides in runs
    ]
