"""A round's clients side by side give the eager weights. A CPU tests all but the capture and the streams."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import TINY, assert_passes, specs_of

from fltest._base.arrays import digest
from fltest.config.knobs import KNOBS
from fltest.tasks.learner import Learner
from fltest.tasks.supervised import SupervisedTask
from fltest.tasks.task import Assignment

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TOLD = {"lr": 0.05, "epochs": 2, "batch_size": 16}
MODELS = """
from torch import nn

def dropout(channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(1024, classes))

class Counting(nn.Linear):
    calls = 0

    def __init__(self, channels, classes):
        super().__init__(1024, classes)

    def forward(self, x):
        self.calls += 1
        return super().forward(x.flatten(1)) / self.calls
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def rounds(request, mini, tmp_path, monkeypatch):
    """Two rounds both ways, which must agree. Gives the warnings, and how many turns the second way took eagerly."""
    (tmp_path / "m.py").write_text(MODELS)
    monkeypatch.setitem(KNOBS, "cuda_graphs", replace(KNOBS["cuda_graphs"], matters=lambda spec: spec.cuda_graphs))
    turns, train = [], Learner.train
    monkeypatch.setattr(Learner, "train", lambda *arguments: turns.append(1) or train(*arguments))

    def run(told=TOLD, deliver=lambda assignment: assignment, **keys):
        digests = []
        for is_captured in (False, True):
            (spec,) = specs_of(tmp_path, **TINY | keys, device=request.param, cuda_graphs=is_captured)
            task = SupervisedTask(spec, mini, tmp_path)
            model, found = task.initial, []
            turns.clear()
            for round, clients in enumerate([[0, 1, 2], [2, 0]], start=1):
                given = [Assignment(client=c, round=round, model=model, told=told, peers=clients.copy) for c in clients]
                replies = [task.train(deliver(one)) for one in given]
                found += [(digest(reply.model), reply.work.steps) for reply in replies]
                model = replies[0].model
            digests.append(found)
        assert digests[0] == digests[1]
        return task.warnings, len(turns)

    return run


def test_only_one_turn_is_taken_eagerly_as_a_check(rounds):
    keys = {"model_name": "LeNetBN", "client_momentum": 0.9, "client_weight_decay": 1e-3}
    assert rounds(**keys) == rounds(TOLD | {"proximal_mu": 0.5, "batch_size": 7}) == ([], 1)


def test_a_client_trains_from_what_it_was_really_given(rounds):
    def deliver(one):
        halved = {name: array / 2 for name, array in one.model.items()}
        return {1: replace(one, model=halved), 2: replace(one, told=TOLD | {"lr": 0.01})}.get(one.client, one)

    assert rounds(deliver=deliver) == ([], 1 + 3)
    assert rounds(attacks=[{"name": "label_flip", "target_clients": [0]}]) == ([], 1 + 2)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_name": "m.py:dropout"}, "draws random numbers"),
        ({"model_name": "m.py:Counting"}, "other weights than the eager one"),
        ({"optimizer": "Adam"}, "rounds otherwise"),
    ],
)
def test_what_cannot_be_captured_trains_eagerly_with_a_note(rounds, keys, reason):
    (warning,), turns = rounds(**keys)
    assert reason in warning
    assert turns >= 5


def test_arithmetic_that_may_not_repeat_is_reported():
    script = """
import torch
from fltest.tasks.devices import arithmetic_warnings, make_repeatable
make_repeatable()
assert arithmetic_warnings() == []
torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
torch.set_float32_matmul_precision("high")
print(*(warning.split()[0] for warning in arithmetic_warnings()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["TF32", "put_"]


@NEEDS_GPU
@pytest.mark.parametrize("framework", ["reference", "flwr", "nvflare"])
def test_a_captured_cell_is_the_eager_one(cell, framework):
    eager, captured = (cell(framework, model_name="LeNet", device="cuda", cuda_graphs=on) for on in (False, True))
    assert_passes(captured)
    assert (captured.history, captured.audit.warnings) == (eager.history, [])
