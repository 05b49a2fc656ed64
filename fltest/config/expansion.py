"""Expanding a config into its runs."""

from fltest.config.resolve import build_spec, named_runs
from fltest.config.sampling import Space
from fltest.config.schema import Config
from fltest.config.spec import RunSpec


def expand_run_specs(config: Config) -> list[RunSpec]:
    """One spec for each combination of the lists (or each sampled one) and each entry of `runs:`."""
    return specs_in(Space(config))


def specs_in(space: Space) -> list[RunSpec]:
    """The specs of a space's rows."""
    runs = [(name, run, overrides) for name, run in named_runs(space.config) for overrides in run.variants()]
    return [
        build_spec(space.config, name, run, knobs | overrides)
        for knobs in map(space.knobs, space.rows)
        for name, run, overrides in runs
    ]
