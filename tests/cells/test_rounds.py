"""Sampling, failures, evaluation on the clients and their state, through each framework's own code."""

import pytest
from helpers import TINY, assert_passes, config_of, made_up_run, specs_of, sums

from fltest import ConfigError
from fltest.config.labels import Labeller
from fltest.config.spec import effective_settings
from fltest.config.sweeps import sweeps_of
from fltest.testing.metamorphic import check_sweep

FRAMEWORKS = ["flwr", "flwr_legacy", "nvflare"]
SAMPLED = {"num_clients": 12, "clients_per_round": 5, "num_rounds": 3}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm", "trimmed_mean"])
def test_one_schedule_and_the_same_failures_give_the_references_models(cell, framework, strategy):
    keys = {**SAMPLED, "failure_rate": 0.3, "strategy": strategy, "metrics": ["federated"]}
    record, reference = cell(framework, **keys), cell(**keys)
    assert_passes(record)
    assert sums(record) == pytest.approx(sums(reference), abs=1e-3)
    assert sums(record) != pytest.approx(sums(cell(**keys | {"failure_rate": 0})), abs=1e-3)
    for name in ("federated_accuracy", "federated_loss"):
        assert record.final[name] == pytest.approx(reference.final[name], abs=1e-3)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_own_draw_trains_and_repeats(cell, framework):
    first, second = (cell(framework, **SAMPLED, sampler="framework") for _ in range(2))
    assert_passes(first)
    assert sums(first) == sums(second) != pytest.approx(sums(cell(**SAMPLED)), abs=1e-3)


@pytest.mark.parametrize("framework", ["reference", "flwr", "flwr_legacy"])
def test_a_round_in_which_all_fail_leaves_the_model(cell, framework):
    record = cell(framework, failure_rate=1)
    assert_passes(record)
    assert len(set(sums(record))) == 1


@pytest.mark.parametrize("kind", ["missing_tensor", "wrong_shape"])
def test_a_malformed_reply_is_left_out_or_stops_the_run(cell, kind):
    keys = {**SAMPLED, "failure_rate": 0.3}
    assert sums(cell(**keys, failure_kind=kind)) == sums(cell(**keys))
    stopped = cell("flwr", **keys, failure_kind=kind)
    assert (stopped.status, stopped.audit.findings) == ("success", [])
    assert stopped.stopped
    assert len(stopped.history) < 3


@pytest.mark.parametrize("framework", ["reference", *FRAMEWORKS])
def test_a_real_error_among_planned_failures_fails_the_cell(cell, framework):
    attack = {"name": "misbehave.py:Client", "params": {"how": "raises"}}
    record = cell(framework, **SAMPLED, failure_rate=0.3, attacks=[attack])
    assert (record.status, record.stopped) == ("failed", None)
    assert "the client broke" in record.error


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_local_tensors_stay_with_a_client_through_rounds_without_it(cell, framework):
    keys = {
        "num_clients": 4,
        "clients_per_round": 2,
        "num_rounds": 4,
        "model_name": "LeNetBN",
        "metrics": ["federated"],
    }
    record, reference = (cell(name, **keys, local_tensors=["bn*"]) for name in (framework, "reference"))
    assert_passes(record)
    assert record.final["federated_loss"] == pytest.approx(reference.final["federated_loss"], abs=1e-4)
    assert record.final["federated_loss"] != pytest.approx(cell(**keys).final["federated_loss"], abs=1e-4)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_scaffolds_controls_come_back_to_their_clients(cell, framework):
    keys = {"strategy": "scaffold", "num_rounds": 3, "metrics": ["federated"]}
    keys |= {} if framework == "nvflare" else {"clients_per_round": 2}  # see docs/findings.md
    record = cell(framework, **keys)
    assert_passes(record)
    assert sums(record) == pytest.approx(sums(cell(**keys)), abs=1e-3)


def test_scaffold_beats_fedavg_on_pathological_shards(cell):
    keys = {"data_distribution": "pathological", "dataset_partitions": 20, "num_clients": 20, "clients_per_round": 4}
    keys |= {"num_rounds": 30, "client_epochs": 2, "max_test_data_size": 1000}
    plain, corrected = (cell(**keys, strategy=name, audit=False).history for name in ("fedavg", "scaffold"))
    assert sum(corrected[round]["accuracy"] - plain[round]["accuracy"] for round in range(21, 31)) / 10 > 0.05


@pytest.mark.parametrize("framework", ["flwr", "flwr_legacy"])
def test_secure_aggregation_with_dropouts_gives_the_mean_of_the_rest(cell, framework):
    keys = {**SAMPLED, "failure_rate": 0.3, "strategy": "secure_aggregation", "metrics": ["federated"]}
    record = cell(framework, **keys)
    assert_passes(record)
    assert not [text for text in record.audit.warnings if "masked" in text]
    assert record.final["loss"] == pytest.approx(cell(**keys).final["loss"], abs=1e-3)


def test_diff_transfer_agrees_with_full_and_is_refused_for_a_supplied_strategy(cell):
    record, full = cell("nvflare", transfer="diff"), cell("nvflare")
    assert_passes(record)
    assert sums(full) != sums(record) == pytest.approx(sums(full), abs=1e-3)
    with pytest.raises(ConfigError, match="median is supplied"):
        specs_of(transfer="diff", strategy="median", runs=["nvflare"])


def test_a_pattern_that_matches_no_tensor_is_named(cell):
    assert (
        "'fc1.wieght' matches no tensor of the model; did you mean 'fc1.weight'?"
        in cell(local_tensors="fc1.wieght").error
    )


def test_a_backend_that_cannot_sample_is_refused_before_training():
    with pytest.raises(ConfigError, match="cannot run with clients_per_round"):
        specs_of(**SAMPLED, runs=["misbehave.py:adds_junk"])


DETECTED = {
    "num_clients": 8,
    "num_rounds": 7,
    "data_distribution": "iid",
    "attacks": [{"name": "gaussian", "params": {"sigma": 0.01}, "target_clients": [2, 5]}],
    "defenses": [{"name": "fldetector", "params": {"window_size": 3, "start_round": 5}}],
    "metrics": ["detection"],
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("strategy", ["fedavg", "trimmed_mean"])
def test_fldetector_excludes_the_attackers_before_the_frameworks_rule(cell, framework, strategy):
    record = cell(framework, **DETECTED, strategy=strategy)
    assert_passes(record)
    assert [(one["detection_fnr"], one["detection_fpr"]) for one in record.history.values()] == [(1, 0)] * 4 + [
        (0, 0)
    ] * 3
    assert sums(record) == pytest.approx(sums(cell(**DETECTED, strategy=strategy, audit=False)), abs=1e-2)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_masks_colluders_and_an_inflated_count_agree_with_the_reference(cell, framework):
    attacks = {"little_is_enough": [0, 1], "little_is_enough_cropped_backdoor": [2, 3], "inflated_count": [4]}
    keys = {
        **SAMPLED,
        "failure_rate": 0.2,
        "attacks": [{"name": name, "target_clients": some} for name, some in attacks.items()],
    }
    record = cell(framework, **keys, defenses=["secure_aggregation"])
    assert_passes(record)
    assert sums(record) == pytest.approx(sums(cell(**keys)), abs=1e-2)
    assert record.final["secagg_mask_to_update_ratio"] > 1
    assert "attack_success_rate" in record.final


@pytest.mark.parametrize(("strategy", "status"), [("fedavg", "PASS"), ("median", "FAIL")])
def test_masks_are_lossless_under_a_mean_and_not_under_a_median(cell, strategy, status):
    testing = {"metamorphic": [{"relation": "secagg_lossless", "values": [1, 2]}]}
    config = config_of(**TINY, strategy=strategy, defenses=["secure_aggregation"], runs=["flwr"], testing=testing)
    (sweep,) = sweeps_of(config, config.testing.metamorphic[0])
    runs = [made_up_run().model_copy(update=dict(cell.of_spec(spec))) for spec in sweep.specs]
    assert check_sweep(sweep, runs).status == status


def test_a_run_with_a_knob_switched_off_has_a_label_of_its_own():
    specs = specs_of(**TINY, failure_rate=[0, 0.2], clients_per_round=[None, 2], runs=["reference"])
    settings = [effective_settings(spec) for spec in specs]
    assert len(set(map(Labeller(settings), settings))) == 4


def test_noise_without_any_clipping_is_said_to_be_all_that_was_tested(cell):
    record = cell(strategy={"name": "local_dp", "params": {"clip_norm": 100, "sensitivity": 0.001}})
    assert [text for text in record.audit.warnings if "tests only its noise" in text]
