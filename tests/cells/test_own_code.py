"""Users' models and strategies: the correct ones pass, and the wrong ones do not."""

import numpy as np
import pytest
from helpers import TINY, specs_of

from fltest.tasks.supervised import SupervisedTask
from fltest.tasks.task import Assignment

MODELS = ["float16", "bfloat16", "float64", "lazy", "odd_tensors", "ExtraState"]


def causes(record):
    assert record.error is None
    return [(finding.round, finding.cause) for finding in record.audit.findings]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("framework", "strategy"),
    [
        ("reference", "fedavg"),
        ("reference", "fedadam"),
        ("flwr", "fedavg"),
        ("nvflare", "fedavg"),
        ("nvflare", "fedavgm"),
    ],
)
def test_a_correct_model_passes(cell, model, framework, strategy):
    if (framework, strategy, model) == ("nvflare", "fedavgm", "odd_tensors"):
        strategy = "fedprox"  # its FedOpt takes neither a mask nor a bool tensor; see docs/findings.md
    record = cell(framework, model_name=f"models.py:{model}", strategy=strategy)
    assert (causes(record), record.audit.inconclusive) == ([], {})
    assert None not in record.final.values()


def test_what_a_client_leaves_in_the_model_reaches_no_other(mini):
    (spec,) = specs_of(**TINY | {"model_name": "models.py:Remembering"})
    task, told = SupervisedTask(spec, mini, mini), {"lr": 0.1, "epochs": 1, "batch_size": 8}
    first, _, again = (
        task.train(Assignment(client=client, round=1, model=task.initial, told=told)).model for client in (0, 1, 0)
    )
    assert np.array_equal(first["linear.bias"], again["linear.bias"])


def test_attacks_and_defenses_leave_a_mask_alone(cell):
    keys = {
        "attacks": [{"name": "sign_flip", "target_clients": [0]}],
        "defenses": [{"name": "norm_clip", "params": {"clip_norm": 0.01}}],
    }
    masked, plain = (cell(model_name=f"models.py:{name}", **keys) for name in ("odd_tensors", "Plain"))
    assert (causes(masked), masked.audit.warnings, masked.final["loss"]) == ([], [], plain.final["loss"])


def implemented(cell, name, framework="flwr", **keys):
    return cell({"framework": framework, "implementation": f"implementations.py:{name}"}, **keys)


@pytest.mark.parametrize(
    ("framework", "name"), [("flwr", "FlowerByPlace"), ("flwr_legacy", "LegacyByPlace"), ("nvflare", "FlareByPlace")]
)
def test_a_strategy_that_knows_clients_by_their_place_fails(cell, framework, name):
    assert causes(implemented(cell, name, framework)) == [(2, "counts_mispaired")]


def test_the_shuffled_order_repeats(cell):
    assert implemented(cell, "Plain").history == implemented(cell, "Plain").history


def test_every_round_is_diagnosed_even_beside_a_mask(cell):
    record = implemented(cell, "WrongTwice", num_rounds=3, model_name="models.py:odd_tensors")
    assert causes(record) == [(1, "client_dropped"), (3, "infinity_lost"), (3, "non_finite")]
    assert record.audit.finding.message.startswith("only one client was counted")


def test_a_changed_setting_is_a_note_and_a_missing_algorithm_is_not(cell):
    record = implemented(cell, "Halving")
    assert causes(record) == []
    assert record.audit.notes == ["the implementation changed lr: in round 2, client 0 trained with lr 0.025, not 0.05"]
    assert causes(implemented(cell, "Plain", strategy="fedprox")) == [
        (1, "wrong_proximal_mu"),
        (2, "wrong_proximal_mu"),
    ]
