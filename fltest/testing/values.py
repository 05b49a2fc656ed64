"""One scalar from a run, or why there is none."""

import math
from collections.abc import Sequence

from fltest._base.causes import Cause
from fltest.records.reports import RunResult
from fltest.strategies._causes import NON_FINITE

CELL_FAILED = Cause(
    "cell_failed", "A run that is to be compared has crashed.", "There is nothing to compare.", "Read that cell's log."
)
METRIC_MISSING = Cause(
    "metric_missing",
    "A run does not report the metric that is to be compared.",
    "There is nothing to compare.",
    "Add the attack or the `metrics` entry that produces this metric.",
)


def unusable(runs: Sequence[RunResult], metric: str) -> tuple[str, str] | None:
    """A cause and a sentence if any run has no finite value of the metric."""
    found: list[tuple[str, str]] = []
    for run in runs:
        value = run.final.get(metric)
        if run.status != "success":
            found.append((CELL_FAILED, f"{run.run_name} failed: {run.error}"))
        elif metric not in run.final:
            found.append((METRIC_MISSING, f"{run.run_name} has no metric {metric}"))
        elif not isinstance(value, int | float) or not math.isfinite(value):
            found.append((NON_FINITE, f"{run.run_name} has {metric} NaN"))
    return (found[0][0], "\n".join(dict.fromkeys(sentence for _, sentence in found))) if found else None


def value_of(run: RunResult, metric: str) -> float:
    """The final value of a metric that `unusable` has let pass."""
    value = run.final[metric]
    assert isinstance(value, int | float)
    return value


def exceeds(high: float, low: float, tolerance: float) -> bool:
    """high − low > tolerance, as decimals: in binary, 0.90 − 0.85 is a hair above 0.05."""
    return high - low > tolerance + (4 * math.ulp(max(abs(high), abs(low))) if tolerance else 0)


def at_chance(runs: Sequence[RunResult], metric: str) -> str | None:
    """Say so if no run has learnt anything, so that a comparison of this metric could not fail."""
    values = [run.final.get(metric) for run in runs]
    if metric == "r2" and all(isinstance(value, float) and value <= 0.03 for value in values):
        return "r2 is no better than that of the mean"
    chance = (
        1 / runs[0].num_classes if runs[0].num_classes and metric.removeprefix("federated_") == "accuracy" else None
    )
    if chance and all(isinstance(value, float) and value <= chance + 0.03 for value in values):
        return f"accuracy is no better than chance ({chance:.2g})"
    return None
