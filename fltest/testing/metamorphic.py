"""Metamorphic testing: how a metric, or the weights, must respond as one parameter moves."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fltest._base.causes import Cause
from fltest.config.labels import show
from fltest.config.sweeps import Sweep
from fltest.defenses.masking import ROUNDING, UNMASKED_SUM
from fltest.records.reports import Outcome, RunResult, Status
from fltest.testing.values import at_chance, exceeds, unusable, value_of

_NOISE_OR_BUG = "Either the effect is smaller than the noise between runs, or the setting does not do what it should."
_TRY_SEEDS = "Try other seeds to tell noise from a trend."
for _name, _means in {
    "clients_scale": "The metric drops as clients are added.",
    "rounds_monotonic": "The metric drops as rounds are added.",
    "attack_strength": "The metric rises as an attack grows stronger.",
    "dp_noise": "The metric rises as more noise is added.",
}.items():
    Cause(_name, _means, _NOISE_OR_BUG, _TRY_SEEDS)
Cause(
    "has_effect",
    "Two values of a setting give bit-identical weights.",
    "A sweep over it compares runs that are all the same.",
    "The value never reaches the weights: check that it is passed on and read, and that it applies here.",
)
Cause(
    "secagg_lossless",
    "The model depends on the masks of secure aggregation.",
    "What is left of the masks is noise in the model.",
    "The masks do not cancel: aggregate every reply, weighted by its examples.",
)


def check_sweep(sweep: Sweep, runs: Sequence[RunResult]) -> Outcome:
    """Whether the runs, one for each value, keep the relation."""
    relation = sweep.relation
    evidence: dict[str, Any] = {
        "run_ids": [run.run_id for run in runs],
        "relation": relation.relation,
        "parameter": relation.swept,
        "direction": relation.direction,
        "values": sweep.values,
        "metric": relation.metric,
        "results": [run.final.get(relation.metric) for run in runs],
        "tolerance": relation.tolerance,
    }
    stopped = [show(value) for value, run in zip(sweep.values, runs, strict=True) if run.stopped]
    idle = [show(value) for value, run in zip(sweep.values, runs, strict=True) if run.cannot_run]
    if stopped:
        detail = f"at {relation.swept} = {stopped[0]} the framework stopped at a client's failure, with no result"
    elif idle:
        detail = f"at {relation.swept} = {idle[0]} it could not run"
    elif problem := unusable(runs, relation.metric):
        evidence["cause"], detail = problem
    else:
        detail, breaches = {"has_effect": _effect, "secagg_lossless": _lossless}.get(relation.relation, _trend)(
            sweep, runs
        )
        if breaches:
            evidence["cause"] = relation.relation
            detail += "\n" + "\n".join(breaches)
    status: Status = "FAIL" if "cause" in evidence else "INCONCLUSIVE" if stopped or idle else "PASS"
    if status == "PASS" and all(run.final == runs[0].final for run in runs):
        status = "INCONCLUSIVE"
        detail += f"\nevery value gives the same weights and metrics, so {relation.swept} did nothing"
    elif status == "PASS" and relation.direction and (reason := at_chance(runs, relation.metric)):
        status, evidence["why"] = "INCONCLUSIVE", reason
        detail += f"\n{reason} at every value, so this could not have failed"
    return Outcome(
        test_type="metamorphic",
        name=f"{relation.relation}: {relation.swept} on {runs[0].run_name}",
        status=status,
        detail=detail,
        evidence=evidence,
    )


def _trend(sweep: Sweep, runs: Sequence[RunResult]) -> tuple[str, list[str]]:
    relation = sweep.relation
    points = [(show(value), value_of(run, relation.metric)) for value, run in zip(sweep.values, runs, strict=True)]
    must_not_drop = relation.direction == "non_decreasing"
    breaches = [
        f"it {'drops' if must_not_drop else 'rises'} by {abs(after - before):.4f} from {start} to {end}"
        for (start, before), (end, after) in itertools.pairwise(points)
        if exceeds(*((before, after) if must_not_drop else (after, before)), relation.tolerance)
    ]
    listed = ", ".join(f"{value} → {result:.4f}" for value, result in points)
    return f"{relation.metric}: {listed} (tol={relation.tolerance:g})", breaches


def _effect(sweep: Sweep, runs: Sequence[RunResult]) -> tuple[str, list[str]]:
    points = [(show(value), run.final["weights_digest"]) for value, run in zip(sweep.values, runs, strict=True)]
    breaches = [
        f"{first} and {second} give bit-identical weights: the setting does nothing"
        for (first, one), (second, other) in itertools.combinations(points, 2)
        if one == other
    ]
    return f"{len(points)} values give {len({mark for _, mark in points})} different model(s)", breaches


def _lossless(sweep: Sweep, runs: Sequence[RunResult]) -> tuple[str, list[str]]:
    relation = sweep.relation
    results = [value_of(run, relation.metric) for run in runs]
    detail = f"{relation.metric} varies by {max(results) - min(results):.3g} (tol={relation.tolerance:g})"
    if not exceeds(max(results), min(results), relation.tolerance):
        return detail, []
    if all(_masks_cancelled(metrics) for run in runs for metrics in run.history.values()):
        return f"{detail}, by rounding alone: each round's model is the mean of the unmasked ones", []
    return detail, ["the result depends on the masks, which cancel only in an example-weighted mean of all replies"]


def _masks_cancelled(metrics: Mapping[str, Any]) -> bool:
    numbers = [metrics.get(name) for name in ("gm_weight_sum", UNMASKED_SUM, ROUNDING)]
    found, unmasked, rounding = (math.nan if number is None else number for number in numbers)
    return abs(found - unmasked) <= rounding
