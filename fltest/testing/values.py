"""One scalar from a run, or why there is none."""

import math
from collections.abc import Sequence

from fltest.records.reports import RunResult


def unusable(runs: Sequence[RunResult], metric: str) -> tuple[str, str] | None:
    """A cause and a sentence if any run has no finite value of the metric."""
    found = []
    for run in runs:
        value = run.final.get(metric)
        if run.status != "success":
            found.append(("cell_failed", f"{run.run_name} failed: {run.error}"))
        elif metric not in run.final:
            found.append(("metric_missing", f"{run.run_name} has no metric {metric}"))
        elif not isinstance(value, int | float) or not math.isfinite(value):
            found.append(("not_finite", f"{run.run_name} has {metric} NaN"))
    return (found[0][0], "\n".join(dict.fromkeys(sentence for _, sentence in found))) if found else None


def value_of(run: RunResult, metric: str) -> float:
    """The final value of a metric that `unusable` has let pass."""
    value = run.final[metric]
    assert isinstance(value, int | float)
    return value


def exceeds(high: float, low: float, tolerance: float) -> bool:
    """high − low > tolerance, as decimals: in binary, 0.90 − 0.85 is a hair above 0.05."""
    return high - low > tolerance + (4 * math.ulp(max(abs(high), abs(low))) if tolerance else 0)


def chance_warnings(runs: Sequence[RunResult]) -> list[str]:
    """A warning if no run has learnt anything."""
    accuracies = [run.final.get("accuracy") for run in runs]
    if all(isinstance(r2 := run.final.get("r2"), float) and r2 <= 0.03 for run in runs):
        return ["r2 is no better than that of the mean, so agreement shows nothing"]
    if not runs[0].num_classes:
        return []
    chance = 1 / runs[0].num_classes
    if all(isinstance(accuracy, float) and accuracy <= chance + 0.03 for accuracy in accuracies):
        return [f"accuracy is no better than chance ({chance:.2g}), so agreement shows nothing"]
    return []
