"""Federated evaluation: does it depend on the model, and is the reported metric the clients' weighted mean?"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fltest._base.arrays import float_names
from fltest.apps.calls import Answer, Numbers, ReplayError
from fltest.apps.prober import Prober, all_nan, shifted
from fltest.records.findings import Check, Verdict

_QUALITY = re.compile(r"loss|acc|auc|dice|f1|error|mse|mae", re.IGNORECASE)


def check_evaluation_uses_model(prober: Prober) -> Verdict:
    """Other models are tried, each farther off, until every measure of quality has moved."""
    baseline, model = prober.baseline.metrics, prober.call.received
    if not baseline or not float_names(model):
        return Verdict("SKIP", "the client reports no metric of a model")
    steady = {name for name, value in baseline.items() if prober.repeat.metrics.get(name) == value}
    wanted = {name for name in baseline if _QUALITY.search(name)}
    moved: set[str] = set()

    def is_done() -> bool:
        return bool(moved) and wanted <= moved

    for size in (0, 3, 10) if steady else ():
        with suppress(ReplayError):
            metrics = (prober.replay(shifted(model, size, seed=size)) if size else prober.answer_to_other_model).metrics
            moved |= {name for name in steady if metrics.get(name) != baseline[name]}
        if is_done():
            break
    if not is_done() and (answer := prober.replay_with_nan(all_nan(model))):
        found = {name: answer.metrics.get(name, math.nan) for name in baseline if math.isfinite(baseline[name])}
        moved |= {n for n, value in found.items() if not math.isfinite(value) or (n in steady and value != baseline[n])}
    still = sorted((wanted or set(baseline)) - moved)
    if moved and (not wanted or wanted & moved):
        warning = f"{', '.join(still)} did not move with the model" if wanted and still else None
        return Verdict("PASS", f"another model gives another {', '.join(sorted(moved)[:3])}", warning=warning)
    if prober.baseline.has_no_data:
        warning = "evaluation does not depend on the model received; it looks like a template's placeholder"
        return Verdict("SKIP", "the clients hold no data that FLTest can see", warning=warning)
    if not all(math.isfinite(baseline[name]) for name in still):
        return Verdict("INCONCLUSIVE", "the client's metrics are not finite")
    if not any(name in steady or "loss" in name.lower() for name in still):
        return Verdict("INCONCLUSIVE", f"{', '.join(still)} varies by itself, which hides the effect of the model")
    message = f"{prober.place}: {', '.join(still)} does not depend on the model received"
    return Verdict("FAIL", f"{message}; load it into the model that is evaluated", "evaluation_ignores_model")


class ReportedMetrics:
    """Gathers, over the rounds, whether each metric that the server reports is the clients' weighted mean."""

    def __init__(self) -> None:
        self._checked: set[str] = set()
        self._others: dict[str, str] = {}
        self._failure: Verdict | None = None

    def look_at(self, round: int, answers: Sequence[Answer], reported: Numbers, place: str) -> None:
        """Judge the metrics that have one name on both sides."""
        weights = np.array([1.0 if answer.weight is None else answer.weight for answer in answers])
        for name, found in reported.items():
            values = np.array([answer.metrics.get(name, math.nan) for answer in answers], np.float64)
            if not weights.any() or not np.isfinite(values).all():
                continue
            tolerance, mean = 1e-5 * np.abs(values).max(), float(np.average(values, weights=weights))
            others = {
                "their pooled root mean square": math.sqrt(np.average(values**2, weights=weights)),
                "their sum": values.sum() if (values % 1 == 0).all() and not _QUALITY.search(name) else math.nan,
                "their least": values.min() if re.search("min|worst|best", name) else math.nan,
                "their largest": values.max() if re.search("max|worst|best", name) else math.nan,
            }
            # A figure rounded for display has fewer digits than any mean.
            if abs(found - mean) <= tolerance or any(found == np.round(mean, digits) for digits in range(2, 7)):
                self._checked.add(name)
            elif kind := next((kind for kind, value in others.items() if abs(found - value) <= tolerance), None):
                self._others[name] = f"{name} is {kind}"
            elif self._failure is None:
                is_plain = abs(found - values.mean()) <= tolerance
                message = (
                    f"{place}: in round {round}, {name} is reported as {found:.6g}"
                    f"{', the plain mean' if is_plain else ''}, and the weighted mean of the clients' is {mean:.6g}; "
                    "multiply each value by its client's example count, and divide by the sum of the counts"
                )
                self._failure = Verdict("FAIL", message, "metric_unweighted" if is_plain else "wrong_metric_mean")

    def checks(self) -> list[Check]:
        """None if the server reported no metric of the clients."""
        warning = f"not a mean of the clients' values: {'; '.join(self._others.values())}" if self._others else None
        passed = Verdict("PASS", f"checked for {', '.join(sorted(self._checked)[:6])}", warning=warning)
        verdict = self._failure or (passed if self._checked else None)
        return [Check.of("reported metrics are weighted means", verdict)] if verdict else []
