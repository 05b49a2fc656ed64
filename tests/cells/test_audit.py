import changes
import numpy as np
import pytest
from audit import SHARED, correct_run
from helpers import specs_of
from safetensors.numpy import load_file

from fltest.commands.client_faults import CLIENT_FAULTS, NO_FAULTS, causes_of, planted_runs
from fltest.commands.selftest import FAULTS, KNOBS_FOR, PLANTED_IN, found_for, planted_cases
from fltest.frameworks.planted import faults, flower, nvflare
from fltest.judging.outcomes import describe
from fltest.records.reports import Outcome
from fltest.testing.privacy import note_privacy


def found(record):
    finding = record.audit.finding
    return finding and (finding.round, finding.stage, finding.cause)


@pytest.mark.parametrize("fault", [*NO_FAULTS, *CLIENT_FAULTS])
def test_a_fault_inside_a_client_is_named_alone(cell, tmp_path, fault):
    (spec,) = specs_of(tmp_path, runs=planted_runs(tmp_path / "planted", [fault]))
    assert causes_of(cell.of_spec(spec)) == ([] if fault in NO_FAULTS else [fault])


def test_the_selftest_plants_every_fault():
    assert list(FAULTS) == [*faults.FAULTS, *flower.OWN_FAULTS, *nvflare.OWN_FAULTS]


@pytest.mark.parametrize(("framework", "fault"), planted_cases())
def test_a_planted_fault_is_found_and_named(cell, framework, fault):
    model = "LeNetBN" if "buffer" in fault or "swapped" in fault else "MLP"
    keys = {"model_name": model, "num_rounds": 3, **KNOBS_FOR.get(fault, {})}
    assert found_for(fault, cell(f"{PLANTED_IN[framework]}:{fault}", **keys)) == FAULTS[fault]


@pytest.mark.parametrize("framework", PLANTED_IN)
@pytest.mark.parametrize("fault", ["nan_spread", "unweighted_in_float16", "float64_in_float32"])
def test_what_a_fault_needs_raises_no_alarm_without_it(cell, framework, fault):
    record = cell(framework, **KNOBS_FOR[fault])
    assert (record.error, found(record), record.audit.inconclusive) == (None, None, {})


@pytest.mark.parametrize("seed", range(18))
def test_a_correct_cell_raises_no_alarm(cell, seed):
    record = cell.of_spec(specs_of(**SHARED, runs=[correct_run(seed, most_fits=30)])[0])
    assert (record.error, found(record)) == (None, None)
    assert list(record.audit.error_over_bound) == list(record.history)


def test_a_hundred_clients_raise_no_alarm(cell):
    record = cell("nvflare", num_clients=100, num_rounds=1, data_distribution="iid", reply_order="arrival")
    assert (record.error, found(record)) == (None, None)


def test_the_diagnosis_gives_the_weights_and_keeps_only_that_rounds_arrays(cell):
    record = cell(f"{PLANTED_IN['flwr']}:unweighted_mean", num_rounds=3)
    first, weights, size = describe(record.audit.finding)
    assert first == "round 1, aggregation: all clients were weighted equally"
    assert weights.endswith("found 0.33 0.33 0.33")
    assert " is off by " in size
    kept = {file.stem: load_file(file) for file in (cell.folder / "failing_round").iterdir()}
    assert len(kept) == 3 + 2 * 3
    mean = np.mean([kept[f"client_{client}_sent"]["fc2.bias"] for client in range(3)], axis=0)
    assert kept["new_global"]["fc2.bias"] == pytest.approx(mean, abs=1e-7)
    assert np.array_equal(kept["previous_global"]["fc2.bias"], kept["client_0_received"]["fc2.bias"])


def test_a_passing_cell_keeps_no_arrays(cell):
    cell("flwr")
    assert sorted(file.name for file in cell.folder.iterdir()) == ["cell.log", "metrics.json", "spec.json"]


@pytest.mark.parametrize(
    ("backend", "status", "finding"),
    [
        ("forgets_a_client", "failed", (1, "participation", "client_missing")),
        ("calls_a_client_twice", "failed", (1, "participation", "client_repeated")),
        ("takes_the_last_client", "success", (1, "aggregation", "client_dropped")),
        ("loses_a_tensor", "failed", (1, "aggregation", "wrong_layout")),
        ("adds_junk", "success", (1, "aggregation", "unexplained")),
    ],
)
def test_a_wrong_backend(cell, backend, status, finding):
    record = cell(f"misbehave.py:{backend}", num_rounds=1)
    assert (record.status, found(record)) == (status, finding)


@pytest.mark.parametrize("backend", ["misbehave.py:forgets_a_client", f"{PLANTED_IN['flwr']}:last_round_skipped"])
def test_a_missing_client_or_round_fails_the_cell_with_the_audit_off(cell, backend):
    record = cell(backend, audit=False)
    assert (record.status, record.audit) == ("failed", None)


@pytest.mark.parametrize("framework", ["reference", "flwr", "nvflare"])
def test_training_that_diverges_is_inconclusive_and_has_no_accuracy(cell, framework):
    record = cell(framework, client_lr=1e12, num_rounds=3, strategy="fedavgm")
    assert (record.status, found(record), record.final["accuracy"]) == ("success", None, None)
    assert "training has diverged" in record.audit.inconclusive[3]


def test_the_right_noise_around_a_wrong_mean_is_not_blamed(cell):
    strategy = {"name": "fixed_clipping", "params": {"clip_norm": 0.05, "noise_multiplier": 0.03}}
    record = cell("flwr", strategy=strategy, model_name="LeNetBN", num_rounds=1)
    assert found(record) == (1, "aggregation", "counters_in_norm")


@pytest.mark.parametrize(
    "case", {case.strategy: case for case in changes.cases()}.values(), ids=lambda one: one.strategy
)
def test_a_single_change_to_each_definition_is_named(cell, tmp_path, case):
    (spec,) = specs_of(**changes.KEYS, runs=[case.run(tmp_path / "changed.py")])
    assert cell.of_spec(spec).audit.finding.cause in case.causes


@pytest.mark.parametrize(
    ("strategy", "params", "epsilon"),
    [
        ("fixed_clipping", {"noise_multiplier": 2**0.5, "equal_weights": True}, 4.377),
        ("local_dp", {"sensitivity": 1, "epsilon": 20}, 31.97),
        ("fixed_clipping", {}, None),
    ],
)
def test_a_cell_with_noise_reports_its_epsilon(cell, strategy, params, epsilon):
    record = cell(strategy={"name": strategy, "params": params})
    note_privacy(outcome := Outcome(test_type="audit", name="", status="PASS", detail="", evidence={}), record)
    assert outcome.evidence.get("epsilon") == (epsilon and pytest.approx(epsilon, rel=0.01))
