"""A new backend or strategy is new files only."""

import shutil

from helpers import ROOT, command, write_config

from fltest import read_report

DESCRIPTOR = """
from fltest import Backend, Engine

TOY = Backend(
    run="toy.adapter:run",
    aliases=["plaything"],
    framework="toy",
    requirement="toy>=3",
    engines={"loop": Engine(packages=["toy"], preload=lambda _: [], memory_mb=lambda _: 0, simulators=lambda _: 0)},
    owns=lambda strategy: strategy.name == "fedavg",
    takes_implementation=False,
)
"""
ADAPTER = """
def run(federation):
    spec, weights = federation.spec, federation.initial_weights()
    for round in range(1, spec.num_rounds + 1):
        replies = [federation.client(index).fit(weights, round) for index in range(spec.num_clients)]
        if spec.strategy.name == "fedavg":
            weights = {name: sum(model[name] for model, _ in replies) / len(replies) for name in weights}
        else:
            weights = federation.aggregate(replies)
        federation.on_round(weights)
"""
STRATEGY = """
from fltest.strategies.fedavg import FedAvg


class Delayed(FedAvg):
    def send(self, trained, received, kept, work):
        return kept or received, trained
"""


def install_toy(folder, descriptor=DESCRIPTOR):
    files = {
        "toy/__init__.py": "",
        "toy/descriptor.py": descriptor,
        "toy/adapter.py": ADAPTER,
        "toy-3.dist-info/METADATA": "Name: toy\nVersion: 3\n",
        "toy-3.dist-info/entry_points.txt": "[fltest.backends]\ntoy = toy.descriptor:TOY\n",
    }
    for name, text in files.items():
        (folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "site" / name).write_text(text)
    return {"PYTHONPATH": str(folder / "site")}


def test_another_package_adds_a_backend(tmp_path):
    env = install_toy(tmp_path)
    config = write_config(tmp_path, strategy=["fedavg", "median"], runs=["plaything"])
    assert command(tmp_path, "run", config, env=env).returncode == 1
    own, supplied = read_report(tmp_path / "reports" / "test_run.json").runs
    assert (own.framework, own.engine, own.versions["toy"]) == ("toy", "loop", "3")
    assert (own.aggregation, own.audit.finding.cause) == ("built-in", "unweighted")
    assert (supplied.aggregation, supplied.status, supplied.audit.finding) == ("supplied", "success", None)
    assert "2 cached" in command(tmp_path, "plan", config, env=env).stdout
    (tmp_path / "site" / "toy" / "adapter.py").write_text(ADAPTER + "# edited")
    assert "0 cached" in command(tmp_path, "plan", config, env=env).stdout


def test_a_descriptor_that_forgets_a_field_is_refused(tmp_path):
    done = command(tmp_path, "list", env=install_toy(tmp_path, DESCRIPTOR.replace(", memory_mb=lambda _: 0", "")))
    assert done.returncode == 2
    assert done.stderr.startswith("the backend 'toy' (toy.descriptor:TOY) cannot be loaded")
    assert "'memory_mb'" in done.stderr


def test_a_new_file_adds_a_strategy_whose_clients_keep_state_on_every_backend(tmp_path):
    copy = shutil.copytree(ROOT / "fltest", tmp_path / "site" / "fltest")
    for name in ("Snakefile", "workflow", "profiles"):
        (copy.parent / name).symlink_to(ROOT / name)
    (copy / "strategies" / "delayed.py").write_text(STRATEGY)
    runs = [*({"framework": name, "strategy": "delayed"} for name in ("reference", "flwr", "nvflare")), "reference"]
    done = command(tmp_path, "run", write_config(tmp_path, runs=runs), env={"PYTHONPATH": str(copy.parent)})
    assert done.returncode == 0, done.stdout + done.stderr
    *delayed, plain = read_report(tmp_path / "reports" / "test_run.json").runs
    assert [run.aggregation for run in delayed] == ["formula", "supplied", "supplied"]
    assert [run.history[2] for run in delayed] == [plain.history[1]] * 3
