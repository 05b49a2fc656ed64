"""Runs that differ in their seed alone, and the spread among them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fltest._base.seeds import stable_hash
from fltest.config.checks import FEWEST_SEEDS
from fltest.config.labels import Params
from fltest.records.reports import RunResult

DEVIATIONS = 3  # in a tolerance that is taken from the seeds


class Spread(NamedTuple):
    """A mean, and the sample standard deviation about it. Both are NaN if any value is."""

    mean: float
    deviation: float


def spread_of(values: Sequence[object]) -> Spread:
    """A run that diverged is not left out, or the others would pass for all."""
    numbers = [value for value in values if isinstance(value, int | float) and math.isfinite(value)]
    if not numbers or len(numbers) < len(values):
        return Spread(math.nan, math.nan)
    return Spread(statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else math.nan)


def setting_of(run: RunResult) -> Params:
    """Its params without the seed."""
    return {name: value for name, value in run.params.items() if name != "seed"}


def setting_key(run: RunResult) -> str:
    """Shared by the seeds of one setting of one entry of `runs`."""
    return stable_hash([run.run_name, run.framework, setting_of(run)])


def by_setting(runs: Iterable[RunResult]) -> dict[str, list[RunResult]]:
    """The runs under their `setting_key`."""
    groups = defaultdict(list)
    for run in runs:
        groups[setting_key(run)].append(run)
    return dict(groups)


def finished(runs: Iterable[RunResult]) -> list[RunResult]:
    """Those that have a last round."""
    return [run for run in runs if run.status == "success" and run.final]


def spreads(runs: Sequence[RunResult]) -> dict[str, Spread]:
    """Of each final metric of those that finished, and of `best_accuracy`, the highest of any round."""
    finals = [run.final | _best(run) for run in finished(runs)]
    names = dict.fromkeys(name for final in finals for name in final if name != "weights_digest")
    return {name: spread_of([final.get(name) for final in finals]) for name in names}


def _best(run: RunResult) -> dict[str, float]:
    known = [one for metrics in run.history.values() if isinstance(one := metrics.get("accuracy"), float)]
    return {"best_accuracy": max(known)} if known else {}


def deviations(runs: Iterable[RunResult], metric: str) -> dict[str, float]:
    """Of the final metric, for each setting that has it from enough seeds."""
    groups = {key: some for key, some in by_setting(finished(runs)).items() if len(some) >= FEWEST_SEEDS}
    found = {key: spread_of([run.final.get(metric) for run in some]).deviation for key, some in groups.items()}
    return {key: deviation for key, deviation in found.items() if not math.isnan(deviation)}
