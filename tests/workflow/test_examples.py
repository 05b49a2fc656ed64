"""The examples, as the manual tells users to run them."""

import shutil
from pathlib import Path

import pytest
import yaml
from helpers import EXAMPLES, command, snakemake, write_config

import fltest
from fltest.cli import main


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(EXAMPLES / "own_code", tmp_path / "my code")


def test_own_data_model_hooks_aggregator_and_backend_through_the_python_entry_point(own_code):
    result = fltest.run(own_code / "own_code.yaml")
    assert result.passed, result.failures
    assert [run.aggregation for run in result.runs] == ["formula", "built-in", "built-in", "user", "user"]
    assert [outcome.status for outcome in result.outcomes] == ["PASS"] * 6
    assert result.runs[0].final["accuracy"] > 0.7


@pytest.mark.slow
def test_pairwise_search_finds_a_wrong_strategy_and_shrinking_reduces_it(own_code, tmp_path):
    done = command(tmp_path, "diff", own_code / "search.yaml")
    assert done.returncode == 1
    assert "buffers were left out" in done.stdout
    assert "only with model_name LeNetBN\n" in done.stdout
    assert command(tmp_path, "shrink", own_code / "search.yaml").returncode == 0
    (file,) = tmp_path.glob("reports/*.yaml")
    shrunk = yaml.safe_load(file.read_text())
    assert (shrunk["num_clients"], shrunk["num_rounds"], shrunk["model_name"]) == (1, 1, "LeNetBN")
    assert not {"optimizer", "client_batch_size", "data_distribution"} & set(shrunk)
    done = command(tmp_path, "diff", file)
    assert done.returncode == 1
    assert "buffers were left out" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flower:unweighted_mean", "nvflare:stale_global_model"])
def test_a_planted_fault_in_a_large_attacked_config_shrinks(tmp_path, fault):
    config = write_config(
        tmp_path,
        num_clients=10,
        num_rounds=10,
        model_name="LeNet",
        attacks=[{"name": "backdoor", "target_clients": [7, 8]}],
        runs=["reference", f"fltest.frameworks.planted.{fault}"],
    )
    assert command(tmp_path, "shrink", config).returncode == 0
    shrunk = yaml.safe_load((tmp_path / "reports" / "test_shrunk_1.yaml").read_text())
    assert (shrunk["num_clients"], shrunk["num_rounds"]) == ((2, 1) if "unweighted" in fault else (1, 2))
    assert (shrunk["model_name"], shrunk.get("attacks")) == ("MLP", None)
    assert command(tmp_path, "diff", "reports/test_shrunk_1.yaml").returncode == 1


@pytest.mark.slow
def test_the_metamorphic_example_through_the_command_and_the_rule(tmp_path):
    assert command(tmp_path, "metamorphic", EXAMPLES / "metamorphic.yaml").returncode == 0
    file = tmp_path / "reports" / "relations_metamorphic.json"
    outcomes = [outcome for outcome in fltest.read_report(file).outcomes if outcome.test_type == "metamorphic"]
    assert [outcome.status for outcome in outcomes] == ["PASS"] * 6
    file.unlink()
    done = snakemake(tmp_path, "metamorphic", "--cores", 1, "--configfile", EXAMPLES / "metamorphic.yaml")
    assert (done.returncode, file.exists()) == (0, True)
    assert "0/0 done" in done.stdout


def test_an_expected_divergence_keeps_exit_0(tmp_path):
    expected = [{"framework": "flwr", "strategy": "fedadam", "cause": "bias_correction", "reason": "known"}]
    config = write_config(tmp_path, strategy="fedadam", runs=["reference", "flwr"], testing={"expected": expected})
    done = command(tmp_path, "diff", config)
    assert done.returncode == 0
    assert "[≈ XFAIL] audit: flwr" in done.stdout


def test_pitfalls_and_list(capsys):
    assert main(["pitfalls", str(EXAMPLES / "pitfalls.yaml")]) == 0
    assert "[high] P4_misconfig_dp" in capsys.readouterr().out
    assert main(["pitfalls", "--strict", str(EXAMPLES / "pitfalls.yaml")]) == 1
    assert main(["list"]) == 0
    assert ["median", "supplied", "supplied", "built-in", "built-in", "supplied", "supplied"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


def test_a_dict_runs_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "data", tmp_path / "my data"))
    keys = yaml.safe_load((EXAMPLES / "data" / "regression.yaml").read_text())
    auto = {"differential": {"tolerance": "auto"}}
    result = fltest.run(keys | {"seed": range(3), "runs": ["reference", "flwr"], "testing": auto})
    assert result.passed, result.failures
    assert [one.evidence["metric"] for one in result.outcomes if one.test_type == "differential"] == ["r2"] * 3
    assert "r2_sd" in Path("reports/regression.summary.csv").read_text()


@pytest.mark.slow
def test_the_lora_example_passes_and_its_evidence_is_small(tmp_path):
    assert command(tmp_path, "diff", EXAMPLES / "data" / "lora.yaml", "--keep-trace").returncode == 0
    sizes = [file.stat().st_size for file in tmp_path.glob("results/cells/*/trace/**/*.safetensors")]
    assert 0 < max(sizes) < 6e6
