"""A user's formula as the definition."""

import numpy as np
import pytest
from helpers import EXAMPLES

from fltest import Recorder, read_report
from fltest.cli import main

NESTEROV = f"{EXAMPLES}/own_code/my_formula.py:Nesterov"
SIGNS = """
import numpy as np

class Signs:
    def aggregate(self, model, replies, weights):
        mean = np.average([reply["w"] for reply in replies], axis=0, weights=weights)
        return {"w": model["w"] + 0.01 * np.sign(mean - model["w"])}

class Random:
    def aggregate(self, model, replies, weights):
        return {"w": replies[0]["w"] + np.random.normal(size=model["w"].shape)}

class Short:
    def aggregate(self, model, replies, weights):
        return {}

class Crashing:
    def aggregate(self, model, replies, weights):
        return model["v"]
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SIGNS)


def record(step, rounds=8, update=1e-2):
    """A float32 server that takes `step(delta, velocity)`."""
    rng, recorder, counts = np.random.default_rng(0), Recorder("trace"), np.float32([10, 30, 70])
    model, velocity = rng.normal(size=50_000).astype(np.float32), np.float32(0)
    recorder.initial({"w": model})
    for round in range(1, rounds + 1):
        replies = [model + (update * rng.normal(size=model.shape)).astype(np.float32) for _ in counts]
        for client, (reply, count) in enumerate(zip(replies, counts, strict=True)):
            recorder.reply(round, client, {"w": model}, {"w": reply}, count)
        delta = sum(reply * count for reply, count in zip(replies, counts, strict=True)) / counts.sum() - model
        velocity = np.float32(0.9) * velocity + delta
        model = model + step(delta, velocity)
        recorder.aggregate(round, {"w": model})


def audit(strategy):
    main(["audit", "trace", "--strategy", strategy])
    return read_report("reports/trace_audit.json").outcomes[0]


@pytest.mark.parametrize(("beta", "status"), [(0.9, "PASS"), (0.89, "FAIL"), (0, "FAIL")])
def test_a_formula_with_state_tells_rounding_from_a_mistake(beta, status):
    record(lambda delta, velocity: delta + np.float32(beta) * velocity)
    assert audit(NESTEROV).status == status


def test_its_parameters_reach_it():
    record(lambda delta, velocity: delta)
    assert audit(f"{{name: '{NESTEROV}', params: {{beta: 0}}}}").status == "PASS"


def test_a_sign_that_rounding_may_flip_is_no_alarm():
    record(lambda delta, velocity: np.float32(0.01) * np.sign(delta), update=1e-3)
    assert audit("mine.py:Signs").status == "PASS"


def test_a_random_formula_earns_no_pass():
    record(lambda delta, velocity: delta, rounds=1)
    assert audit("mine.py:Random").status != "PASS"


@pytest.mark.parametrize(
    ("name", "message"),
    [("Short", "w is missing"), ("Crashing", "mine.py, line 19: KeyError"), ("Absent", "defines no")],
)
def test_a_broken_formula_is_named(name, message, capsys):
    record(lambda delta, velocity: delta, rounds=1)
    assert main(["audit", "trace", "--strategy", f"mine.py:{name}"]) == 2
    assert message in capsys.readouterr().err
