"""The metrics of one global model."""

import math
from typing import Any

import numpy as np

from fltest._base import usercode
from fltest._base.arrays import Examples, Weights, conform, digest, float_names
from fltest._base.errors import FLTestError
from fltest.attacks import MembershipInference
from fltest.attacks.poisoning import Trigger
from fltest.config.spec import RunSpec
from fltest.records.cells import Metrics
from fltest.tasks.data import Data
from fltest.tasks.learner import Learner, Scores


def _sum(array: np.ndarray, initial: np.ndarray) -> float:
    """Without what was not finite from the start, such as a mask."""
    is_counted = np.isfinite(initial)
    return (array if is_counted.all() else array[is_counted]).sum(dtype=np.float64)


def of_weights(model: Weights, initial: Weights) -> Metrics:
    """What every task reports of a model."""
    model = conform(model, initial)
    total = sum(_sum(model[name], initial[name]) for name in float_names(model))
    return {"gm_weight_sum": float(total), "weights_digest": digest(model)}


def _accuracy(scores: Scores, labels: np.ndarray) -> float:
    """NaN if any output is not finite."""
    return float(
        np.where(np.isfinite(scores.outputs).all(axis=1), scores.outputs.argmax(axis=1) == labels, np.nan).mean()
    )


def means_of(scores: Scores, y: np.ndarray, data: Data) -> dict[str, float]:
    """The task's metrics that are means over examples, so that clients' can be averaged."""
    loss = float(scores.losses.mean())
    if y.dtype.kind == "i":
        return {"accuracy": _accuracy(scores, y), "loss": loss}
    errors = data.in_own_units(scores.outputs) - data.in_own_units(y)
    return {"mse": float(np.mean(errors**2)), "mae": float(np.abs(errors).mean()), "loss": loss}


def _own_metrics(spec: RunSpec, scores: Scores, y: np.ndarray, data: Data) -> Metrics:
    outputs, targets = (scores.outputs, y) if y.dtype.kind == "i" else map(data.in_own_units, (scores.outputs, y))
    metrics: Metrics = {}
    for name in filter(usercode.is_reference, spec.metrics):
        value = usercode.load_function(name, spec.base_dir, "outputs", "targets")(outputs.copy(), targets.copy())
        metrics[name] = as_number(value, name)
    return metrics


def as_number(value: Any, name: str) -> float:
    """A user's metric."""
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise FLTestError(f"{name} must be one number, not {str(value)[:60]}") from None


def evaluate(weights: Weights, round: int, spec: RunSpec, learner: Learner, data: Data) -> Metrics:
    """The task's metrics, the weights' digest, and what the spec's attacks measure."""
    learner.load(weights)
    scores, is_regression = learner.score(data.test), spec.task == "regression"
    means = means_of(scores, data.test.y, data)
    if is_regression:
        variance = float(data.in_own_units(data.test.y).var(axis=0).mean())
        means["r2"] = 1 - means["mse"] / variance if variance else math.nan
    metrics: Metrics = {
        **means,
        **of_weights(weights, learner.initial),
        **_own_metrics(spec, scores, data.test.y, data),
    }
    # In reverse, so that of two attacks of a kind the first is the one measured.
    for attack in (entry.built_in() for entry in reversed(spec.attacks)):
        if isinstance(attack, Trigger):
            others = data.test.x[data.test.y != attack.target_label]
            patched = Examples(attack.patched(others), np.full(len(others), attack.target_label))
            metrics["attack_success_rate"] = _accuracy(learner.score(patched), patched.y)
        elif isinstance(attack, MembershipInference):
            x, y = data.shard(attack.target_client)
            members = Examples(x[: attack.max_samples], y[: attack.max_samples])
            metrics.update(attack.score(learner.score(members).losses, scores.losses[: attack.max_samples]))
    if "per_client" in spec.metrics and round == spec.num_rounds:
        each = [means_of(learner.score(one), one.y, data) for one in map(data.shard, range(spec.num_clients))]
        own = [one["mse" if is_regression else "accuracy"] for one in each]
        if is_regression:
            metrics |= {"per_client_mse_mean": float(np.mean(own)), "per_client_mse_max": float(np.max(own))}
        else:
            metrics |= {"per_client_acc_mean": float(np.mean(own)), "per_client_acc_min": float(np.min(own))}
    return metrics
