import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import APART, FIXTURES, IN_ROUNDS, ROOT, case, specs_of

from fltest.cli import _parser
from fltest.commands.hunt import plan_of
from fltest.commands.selftest import PLANTED_IN
from fltest.config.spec import aggregation_source
from fltest.pipeline.interpreter import interpreter_of
from fltest.records.reports import RunResult
from fltest.reporting.folder import ReportFolder
from fltest.reporting.reproducers import write_reproducers
from fltest.testing.hunts import hunt_outcomes
from fltest.testing.known import known_findings


@pytest.fixture
def hunt(cell, tmp_path, monkeypatch):
    """The outcomes of one hunt's cell, with its reproducers written."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "hunted.py", tmp_path)

    def run(*flags):
        (spec,) = plan_of(_parser().parse_args(["hunt", *map(str, flags)])).specs
        facts = {"run_name": spec.run_name, "logical_key": "", "engine": spec.engine, "num_classes": 0}
        record = cell.of_spec(spec)
        assert record.error is None
        result = RunResult(**dict(record), **facts, aggregation=aggregation_source(spec), folder=str(cell.folder))
        outcomes = hunt_outcomes([result], "found")
        write_reproducers(outcomes, [result], ReportFolder(tmp_path, "found", "hunt"), "hunt")
        return outcomes

    return run


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


def by_cause(outcomes):
    return {outcome.evidence["cause"]: outcome for outcome in outcomes if outcome.status == "FAIL"}


def run_script(outcome):
    framework = outcome.evidence["framework"]
    python = interpreter_of(specs_of(runs=[framework])[0]) if framework in APART else sys.executable
    return subprocess.run([python, outcome.evidence["reproducer"]], capture_output=True, text=True)


@pytest.mark.parametrize("strategy", IN_ROUNDS)
def test_an_independent_float32_implementation_raises_no_alarm(hunt, strategy):
    outcomes = hunt("--framework", f"{ROOT / 'benchmarks' / 'plain.py'}:run", "--strategy", strategy)
    assert (by_cause(outcomes), outcomes[0].status) == ({}, "PASS")


@pytest.mark.parametrize(("framework", "known"), [("reference", None), ("flwr", ["flower_noise_at_large_epsilon"])])
def test_canaries_show_that_flowers_local_noise_is_too_little_for_a_large_epsilon(hunt, framework, known):
    outcomes = hunt("--framework", framework, "--strategy", "local_dp", "--rounds", "1")
    (attack,) = (one for one in outcomes if "32 canaries show" in one.detail)
    assert (attack.status, attack.evidence.get("known")) == ("FAIL" if known else "PASS", known)


@pytest.mark.parametrize("strategy", ["fedavg", "fedbuff"])
def test_the_reference_raises_no_alarm_in_real_rounds_either(hunt, strategy):
    assert statuses(hunt("--framework", "reference", "--strategy", strategy)) == ["PASS", "PASS"]


@pytest.mark.parametrize(
    ("framework", "strategy", "findings"),
    [
        ("flwr", "bulyan", {"flower_bulyan_one_pass", "flower_krum_mask", "flower_key_order"}),
        ("flwr_legacy", "adaptive_clipping", {"flower_clipping_wrong_way", "flower_scalar_not_clipped"}),
        ("nvflare", "fedavg", {"nvflare_zero_weight", "nvflare_float16_overflow"}),
        ("nvflare", "fedbuff", {"nvflare_buffered_discount", "nvflare_buffered_empty_tensor"}),
        case("appfl", "appfl", "fedbuff", {"appfl_fedbuff_base"}, slow=True),
        case("appfl", "appfl", "fedavg", {"appfl_buffers_unweighted", "appfl_tied_weights"}, slow=True),
        case("pfl", "pfl", "local_dp", {"pfl_clipping_nan", "pfl_float32_updates"}, slow=True),
        case("fluke", "fluke", "fednova", {"fluke_integer_buffers", "fluke_weights_on_models"}, slow=True),
    ],
)
def test_known_findings_are_found_labelled_and_reproduced_by_the_framework_alone(hunt, framework, strategy, findings):
    failed = [one for one in hunt("--framework", framework, "--strategy", strategy) if one.status == "FAIL"]
    known = {one.evidence["known"][0]: one for one in failed if "known" in one.evidence}
    assert findings <= known.keys()
    outcome = known[min(findings)]
    assert (outcome.evidence["framework"], outcome.evidence["strategy"]) == (framework, strategy)
    assert "known in " in outcome.detail
    report, cause = Path(outcome.evidence["bug_report"]).read_text(), known_findings()[min(findings)].root_cause
    assert [text for text in (cause.verdict, cause.documented, *cause.code) if text not in report] == []
    is_preview = strategy == "adaptive_clipping"
    assert ("a preview" in outcome.detail, "a preview" in report) == (is_preview, is_preview)
    done = run_script(outcome)
    assert (done.returncode, [line.split(":")[0] for line in done.stdout.splitlines()]) == (1, ["expected", "found"])
    nodes = list(ast.walk(ast.parse(Path(outcome.evidence["reproducer"]).read_bytes())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages - {"torch", "omegaconf"} == {"numpy", framework.removesuffix("_legacy")}


@pytest.mark.slow
def test_a_secure_aggregation_script_sums_the_replies_in_the_order_that_the_cell_did(hunt):
    outcomes = hunt("--framework", "flwr_legacy", "--strategy", "secure_aggregation", "--seed", 1)
    done = run_script(by_cause(outcomes)["malformed_reply_counted"])
    expected, found = done.stdout.splitlines()
    assert (done.returncode, "fc2.weight" in expected, "fc2.weight" in found) == (1, True, False)


def test_one_fault_does_not_mask_the_next_and_a_reproducer_passes_once_its_fault_is_fixed(hunt, tmp_path):
    found = by_cause(hunt("--implementation", "hunted.py:TwoFaults", "--strategy", "fedavg"))
    assert found["crash: IndexError"].evidence["needs"] == ["empty"]
    outcome = found["unweighted"]
    assert "known" not in outcome.evidence
    assert "shrunk to 2 client(s), 1 round(s)" in outcome.detail
    assert "McMahan" in (tmp_path / outcome.evidence["bug_report"]).read_text()
    assert run_script(outcome).returncode == 1
    source = tmp_path / "hunted.py"
    source.write_text(source.read_text().replace("[1] * len(counts)", "counts"))
    assert run_script(outcome).returncode == 0


def test_a_loop_without_end_is_a_failure_and_no_refusal_and_the_hunt_goes_on(hunt):
    found = by_cause(hunt("--implementation", "hunted.py:LoopsOnNan", "--strategy", "fedavg"))
    assert found.keys() == {"hang", "crash: IndexError"}
    assert found["hang"].evidence["needs"] == ["nan"]
    assert re.search(r"still running after \d+ s of processor time, in mean of \S*hunted.py", found["hang"].detail)
    assert "shrunk" not in found["hang"].detail


def test_refusing_a_hostile_input_is_correct(hunt):
    outcomes = hunt("--implementation", "hunted.py:Right", "--strategy", "fedavg")
    assert statuses(outcomes) == ["PASS", "PASS"]
    assert "a reply is not finite" in outcomes[1].detail


def test_too_few_rounds_earn_no_pass(hunt):
    assert statuses(hunt("--framework", "flwr", "--strategy", "fedavg", "--rounds", 5)) == ["INCONCLUSIVE"] * 2


@pytest.mark.slow
def test_without_a_formula_an_implementation_that_equals_a_usual_rule_passes(hunt):
    right = hunt("--implementation", "hunted.py:Right", "--rounds", 50)
    assert statuses(right) == ["PASS", "SKIP"]
    assert "equals a usual rule" in right[0].detail


def test_without_a_formula_the_laws_judge(hunt):
    own = hunt("--implementation", "hunted.py:EverySecondRound", "--rounds", 8)
    assert (statuses(own), "no formula was checked" in own[0].detail) == (["INCONCLUSIVE", "SKIP"], True)
    wrong = by_cause(hunt("--implementation", "hunted.py:FirstCountsTwice", "--rounds", 5))
    assert run_script(wrong["order_dependent"]).returncode == 1


@pytest.mark.parametrize("framework", PLANTED_IN)
@pytest.mark.parametrize(("fault", "cause"), [("nan_spread", "non_finite_spread"), ("float16_down", "float16_down")])
def test_a_planted_fault_is_named_and_its_arrays_kept(hunt, framework, fault, cause, tmp_path):
    outcome = by_cause(hunt("--framework", f"{PLANTED_IN[framework]}:{fault}", "--rounds", 60))[cause]
    assert "no reproducer: " in outcome.detail
    assert (tmp_path / outcome.evidence["arrays"] / "new_global.safetensors").exists()


def test_a_fault_that_needs_a_stale_reply_shrinks_to_one_that_is_a_step_late(hunt):
    outcomes = hunt("--framework", f"{PLANTED_IN['nvflare']}:discount_left_out", "--strategy", "fedbuff")
    assert "2 round(s)" in by_cause(outcomes)["staleness_ignored"].detail
