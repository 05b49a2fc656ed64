"""Results across seeds, and the tolerance that follows from them."""

import csv
import io

import pytest
from helpers import config_of, made_up_run, overview_of, terminal

from fltest import ConfigError
from fltest.pipeline.plan import Plan
from fltest.reporting.exports import summary_csv
from fltest.testing.differential import cross_framework

STEADY = [0.80, 0.81, 0.82]


def runs_of(accuracies, framework="reference", **knobs):
    return [made_up_run(accuracy, framework, seed=seed, **knobs) for seed, accuracy in enumerate(accuracies)]


def statuses(runs):
    return [outcome.status for outcome in cross_framework(runs, tolerance="auto")]


def test_each_setting_has_its_mean_and_deviation_and_no_seed_is_dropped_in_silence():
    crashed = made_up_run(error="broke", seed=3)
    overview = overview_of([*runs_of(STEADY), crashed, *runs_of([0.5, None, 0.5], client_lr=1)])
    steady, diverged = csv.DictReader(io.StringIO(summary_csv(overview).decode("utf-8-sig")))
    assert (steady["seeds"], steady["finished"], diverged["accuracy_mean"]) == ("4", "3", "")
    names = ("accuracy_mean", "accuracy_sd", "best_accuracy_mean")
    assert [float(steady[name]) for name in names] == pytest.approx([0.81, 0.01, 0.81])
    lines = [" ".join(line.split()) for line in terminal(overview).splitlines()]
    assert "reference 0.01 3 of 4 0.8100 ± 0.0100 0.5000 ± 0.0000" in lines
    assert "reference 1.0 3 NaN ± NaN 0.5000 ± 0.0000" in lines


def test_the_tolerance_is_three_deviations_of_the_steadiest_run_of_that_setting():
    outcomes = cross_framework([*runs_of(STEADY), *runs_of([0.829, 0.841, 0.3], "flwr")], tolerance="auto")
    assert [outcome.status for outcome in outcomes] == ["PASS", "FAIL", "FAIL"]
    assert outcomes[0].evidence["tolerance"] == pytest.approx(0.03)
    noisy = [*runs_of([0.5, 0.6, 0.7], client_lr=1), *runs_of([0.6, 0.7, 0.8], "flwr", client_lr=1)]
    assert statuses([*runs_of(STEADY), *runs_of([0.9, 0.91, 0.92], "flwr"), *noisy]) == ["FAIL"] * 3 + ["PASS"] * 3


def test_too_few_seeds_earn_no_tolerance():
    assert statuses([*runs_of([0.1, 0.9]), *runs_of([0.1, 0.89], "flwr")]) == ["PASS", "INCONCLUSIVE"]
    keys = {"dataset": "fashion_mnist_mini", "runs": ["reference", "flwr"]}
    keys["testing"] = {"differential": {"tolerance": "Auto"}}
    with pytest.raises(ConfigError, match="auto needs 3 seeds"):
        Plan(config_of(**keys, seed=[1, 2]), "diff").check_runnable()
    with pytest.raises(ConfigError, match="cannot be auto"):
        config_of(testing={"differential": {"tolerance": "auto", "mode": "determinism"}})
