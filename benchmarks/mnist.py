"""Parity and the attack table on the full MNIST.

Usage: python benchmarks/mnist.py ROOT, where ROOT is a torchvision root (MNIST is downloaded if it is not there).

Two figures depart from those that SEED-VT/FLTest published. The undefended backdoor is read while it climbs: over six
more seeds and partitions its success is 0.34 to 0.45 after round 2 and 0.56 to 0.71 after round 3, so the published
0.47 is less than one round behind. Krum keeps one client's model, whose accuracy is noisy: 0.85 to 0.91 over all nine
runs, against 0.83. Both gaps point the same way in every run, and which detail of that tool causes them is not
established.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from harness import write_config

import fltest

ATTACKERS = {"target_clients": [0, 1]}
BACKDOOR = [{"name": "backdoor", "params": {"infection_rate": 0.8, "patch_size": 5}, **ATTACKERS}]
SCENARIOS = {
    "none": {},
    "label_flip": {"attacks": [{"name": "label_flip", **ATTACKERS}]},
    "sign_flip, scale 3": {"attacks": [{"name": "sign_flip", "params": {"scale": 3}, **ATTACKERS}]},
    "backdoor": {"attacks": BACKDOOR},
    "backdoor + median": {"attacks": BACKDOOR, "defenses": ["median"]},
    "backdoor + krum, f = 2": {"attacks": BACKDOOR, "defenses": [{"name": "krum", "params": {"num_byzantine": 2}}]},
}


def spread(runs: list[fltest.RunResult], metric: str) -> str:
    values = [run.final[metric] for run in runs if metric in run.final]
    return f"{values[0]:.3f} ({min(values):.3f} to {max(values):.3f})" if values else ""


def main(root: Path) -> bool:
    shared = {
        "dataset_cache_path": str(root),
        "model_name": "MLP",
        "client_lr": 0.05,
        "dataset_partitions": 20,
        "max_test_data_size": 1024,
    }
    three_way = {"runs": ["reference", "flwr", "nvflare"], "testing": {"differential": {"tolerance": 0.002}}}
    parity = fltest.run(write_config(Path(), "parity", **shared, **three_way, num_clients=3, num_rounds=2))
    print(*(f"{run.run_name} {run.final.get('accuracy')}" for run in parity.runs), parity.outcomes[-1].detail, sep="\n")
    runs = [{"name": name, **keys} for name, keys in SCENARIOS.items()]
    config = write_config(Path(), "attacks", **shared, num_clients=6, num_rounds=3, seed=[786, 1, 2], runs=runs)
    table = fltest.run(config, command="run")
    print("\n| Scenario | Accuracy | Attack success |\n|---|---|---|")
    for name in SCENARIOS:
        own = [run for run in table.runs if run.run_name == name]
        print(f"| {name} | {spread(own, 'accuracy')} | {spread(own, 'attack_success_rate')} |")
    return parity.passed and table.passed and all(run.final["accuracy"] > 0.82 for run in parity.runs)


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.exit(0 if main(root) else 1)
