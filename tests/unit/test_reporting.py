import csv
import io
from xml.etree import ElementTree

import pytest
from helpers import config_of, made_up_run, overview_of, terminal

from fltest.config.sweeps import sweeps_of
from fltest.records.findings import Finding
from fltest.reporting.exports import junit_xml, tidy_csv
from fltest.testing.metamorphic import check_sweep

MARKUP = "<script>window.injected=1</script><b>[red]x"
FORMULA = "=1+1"
UNWEIGHTED = Finding(
    round=1,
    stage="aggregation",
    cause="unweighted",
    message="all clients were weighted equally",
    expected_weights=[0.4, 0.6],
    found_weights=[0.5, 0.5],
)


@pytest.fixture(scope="module")
def small():
    return overview_of(
        [
            made_up_run(name=FORMULA),
            made_up_run(framework="flwr", name=MARKUP, finding=UNWEIGHTED),
            made_up_run(framework="nvflare", error="broke \x1b[2J", seed=1),
        ]
    )


@pytest.fixture(scope="module")
def large():
    return overview_of(
        [
            made_up_run(framework=name, seed=seed, finding=UNWEIGHTED if name == "flwr" and seed % 5 == 0 else None)
            for seed in range(500)
            for name in ("reference", "flwr")
        ]
    )


def test_the_terminal_states_shared_settings_once_and_ends_with_the_diagnosis(small):
    text = terminal(small)
    assert text.splitlines()[0].startswith("dataset mnist, data_distribution iid, model_name LeNet")
    assert text.splitlines()[1].split()[:2] == ["run", "seed"]
    assert text.index("[✓ PASS]") < text.index("[✗ FAIL]") < text.index("expected 0.40 0.60, found 0.50 0.50")
    assert MARKUP in text
    assert "\x1b" not in text
    assert text.splitlines()[-1] == "FAIL: 2 PASS, 3 FAIL"


def test_a_thousand_cells_fit_a_screen_or_two(large):
    text = terminal(large)
    assert len(text.splitlines()) <= 50
    assert "99 more fail the same way" in text


def test_junit_has_a_case_for_each_outcome(small):
    root = ElementTree.fromstring(junit_xml(MARKUP, small))
    assert (root.get("tests"), root.get("failures")) == ("5", "3")
    assert [case.get("name") for case in root.iter("testcase")] == [outcome.name for outcome in small.outcomes]
    assert not list(root.iter("script"))


def test_the_csv_has_a_row_for_each_run_and_round_and_no_formula(small):
    rows = list(csv.DictReader(io.StringIO(tidy_csv(small).decode("utf-8-sig"))))
    assert [(row["run_name"], row["round"]) for row in rows] == [
        *(("'" + FORMULA, "1"), ("'" + FORMULA, "2"), (MARKUP, "1"), (MARKUP, "2"), ("nvflare", ""))
    ]
    assert rows[1]["loss"] == "0.5"


def test_a_lead_is_given_only_where_it_can_be_true():
    full = made_up_run(seed=2, error="No space left on device in /scratch").model_copy(update={"mishap": "disk_full"})
    assert "only with" not in (text := terminal(overview_of([made_up_run(seed=1), full])))
    assert "next: free space" in text
    wrong = made_up_run(seed=2, finding=UNWEIGHTED)
    assert "only with seed 2" in terminal(overview_of([made_up_run(seed=1), wrong]))
    assert "only with" not in terminal(overview_of([made_up_run(seed=1, error="broke"), wrong]))


def test_a_sample_of_a_grid_names_the_one_setting_that_parts_its_failures_from_its_passes():
    passing = [made_up_run(model_name="MLP", seed=seed) for seed in (1, 2, 3)]
    failing = [made_up_run(model_name="LeNetBN", seed=seed, finding=UNWEIGHTED) for seed in (4, 5, 6)]
    assert "only with model_name LeNetBN\n" in terminal(overview_of(passing + failing))
    assert "only with" not in terminal(overview_of(passing + failing[:2]))


def test_a_setting_without_effect_is_not_put_down_to_the_seed():
    relation = {"relation": "has_effect", "parameter": "client_lr", "values": [0.1, 0.2]}
    config = config_of(testing={"metamorphic": [relation]})
    (sweep,) = sweeps_of(config, config.testing.metamorphic[0])
    runs = [made_up_run(client_lr=rate) for rate in relation["values"]]
    text = terminal(overview_of(runs, check_sweep(sweep, runs)))
    assert ("never reaches the weights" in text, "seeds" in text) == (True, False)


def test_a_users_class_is_blamed_by_its_name():
    run = made_up_run(framework="flwr", finding=UNWEIGHTED)
    assert "comes from" not in terminal(overview_of([run]))
    own = run.model_copy(update={"implementation": "mine.py:Mine"})
    assert "this comes from mine.py:Mine, and not flwr's own class" in terminal(overview_of([own]))
