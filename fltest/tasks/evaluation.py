"""The metrics of one global model."""

import numpy as np

from fltest._base.arrays import Examples, Weights, conform, digest, float_names
from fltest.attacks import MembershipInference
from fltest.attacks.poisoning import Trigger
from fltest.config.spec import RunSpec
from fltest.records.cells import Metrics
from fltest.tasks.data import Data
from fltest.tasks.learner import Learner


def _sum(array: np.ndarray, initial: np.ndarray) -> float:
    """Without what was not finite from the start, such as a mask."""
    is_counted = np.isfinite(initial)
    return (array if is_counted.all() else array[is_counted]).sum(dtype=np.float64)


def evaluate(weights: Weights, round: int, spec: RunSpec, learner: Learner, data: Data) -> Metrics:
    """Accuracy, loss, the weights' digest, and what the spec's attacks measure."""
    learner.load(weights)
    model = conform(weights, learner.initial)
    right, losses = learner.score(data.test)
    metrics: Metrics = {
        "accuracy": float(right.mean()),
        "loss": float(losses.mean()),
        "gm_weight_sum": float(sum(_sum(model[name], learner.initial[name]) for name in float_names(model))),
        "weights_digest": digest(model),
    }
    # In reverse, so that of two attacks of a kind the first is the one measured.
    for attack in (entry.built_in() for entry in reversed(spec.attacks)):
        if isinstance(attack, Trigger):
            others = data.test.x[data.test.y != attack.target_label]
            patched = Examples(attack.patched(others), np.full(len(others), attack.target_label))
            metrics["attack_success_rate"] = float(learner.score(patched)[0].mean())
        elif isinstance(attack, MembershipInference):
            x, y = data.shard(attack.target_client)
            members = Examples(x[: attack.max_samples], y[: attack.max_samples])
            metrics.update(attack.score(learner.score(members)[1], losses[: attack.max_samples]))
    if "per_client" in spec.metrics and round == spec.num_rounds:
        own = [learner.score(data.shard(client))[0].mean() for client in range(spec.num_clients)]
        metrics |= {"per_client_acc_mean": float(np.mean(own)), "per_client_acc_min": float(np.min(own))}
    return metrics
