"""The metrics that a check can name, and what produces each."""

from fltest.config.knobs import METRIC_GROUPS, has_own_task
from fltest.config.spec import RunSpec
from fltest.defenses import DEFENSES

# The attack, the defense or the entry of `metrics` that a run needs for each; None where every run has it.
METRICS = {
    "accuracy": None,
    "mse": None,
    "mae": None,
    "r2": None,
    "loss": None,
    "gm_weight_sum": None,
    "per_client_acc_mean": "per_client",
    "per_client_acc_min": "per_client",
    "federated_accuracy": "federated",
    "federated_loss": "federated",
    "federated_mse": "federated",
    "federated_mae": "federated",
    "per_client_mse_mean": "per_client",
    "per_client_mse_max": "per_client",
    "detection_fnr": "detection",
    "detection_fpr": "detection",
    "secagg_mask_to_update_ratio": "secure_aggregation",
    "attack_success_rate": "backdoor",
    "reconstruction_mse": "dlg",
    "reconstruction_psnr": "dlg",
    "label_recovery": "dlg",
    "membership_inference_auc": "membership_inference",
    "membership_loss_gap": "membership_inference",
}


def missing_metric(spec: RunSpec, metric: str) -> str | None:
    """Why this run would not produce the metric, if it would not."""
    if metric not in METRICS:
        return (
            None
            if metric in spec.metrics
            else f"the run {spec.run_name} cannot produce {metric}; add it to its metrics"
        )
    needed, words = METRICS[metric], set(metric.split("_"))
    unfit = {"accuracy", "acc"} if spec.task == "regression" else set() if has_own_task(spec) else {"mse", "mae", "r2"}
    if words & unfit and needed != "dlg":
        other = "r2, mse or mae" if spec.task == "regression" else "accuracy or loss"
        return f"the task of the run {spec.run_name} has no {metric}; name {other}"
    names = [*spec.metrics, *(entry.name for entry in (*spec.attacks, *spec.defenses))]
    if needed is None or any(name == needed or name.endswith(f"_{needed}") for name in names):  # any kind of backdoor
        return None
    key = "metrics" if needed in METRIC_GROUPS else "defenses" if needed in DEFENSES else "attacks"
    return f"the run {spec.run_name} cannot produce {metric}; add {needed} to its {key}"
