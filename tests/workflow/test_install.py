"""`fltest install`, and cells in environments of their own."""

import shutil
import subprocess

import pytest
from helpers import APART, EXAMPLES, command, snakemake, write_config

from fltest import read_report
from fltest.config.environments import version_of


@pytest.mark.parametrize(
    ("run", "advice"),
    [("pfl", "fltest install pfl"), ({"framework": "flwr", "python": "flwr==1.12.0"}, "fltest install flwr==1.12.0")],
)
def test_a_missing_environment_is_refused_with_the_command_that_makes_it(tmp_path, run, advice):
    done = command(tmp_path, "run", write_config(tmp_path, runs=[run]), env={"FLTEST_ENVS": str(tmp_path / "none")})
    assert (done.returncode, done.stderr.strip().endswith(advice)) == (2, True)


@pytest.mark.parametrize(("name", "said"), [("apfl", "did you mean 'appfl'"), ("flower", "write flwr==VERSION")])
def test_a_name_that_needs_no_environment_makes_none(tmp_path, name, said):
    done = command(tmp_path, "install", "pfl", name, env={"FLTEST_ENVS": str(tmp_path / "envs")})
    assert (done.returncode, said in done.stderr, (tmp_path / "envs").exists()) == (2, True, False)


def test_an_install_that_fails_leaves_nothing(tmp_path):
    done = command(tmp_path, "install", "pfl", env={"FLTEST_ENVS": str(tmp_path / "envs"), "PIP_NO_INDEX": "1"})
    assert (done.returncode, list((tmp_path / "envs").iterdir())) == (2, [])
    assert "pip could not install pfl==" in done.stderr


@pytest.mark.skipif(not all(map(version_of, APART)), reason="needs: fltest install appfl pfl fluke")
def test_fedavg_passes_six_ways(tmp_path):
    assert command(tmp_path, "diff", EXAMPLES / "six_ways.yaml", "--strict").returncode == 0
    report = read_report(tmp_path / "reports" / "six_ways_differential.json")
    assert report.summary["PASS"] == 7
    assert [run.aggregation for run in report.runs] == ["formula", *["built-in"] * 5]


@pytest.mark.slow
def test_another_release_runs_beside_the_installed_one_with_its_torch(tmp_path):
    home = {"FLTEST_ENVS": str(tmp_path / "my envs")}
    assert command(tmp_path, "install", "flwr==1.12.0", env=home).returncode == 0
    assert not list(tmp_path.glob("my envs/*/lib/*/site-packages/torch"))
    (python,) = tmp_path.glob("my envs/*/bin/python")
    subprocess.run([python, "-c", "import pandas, pyarrow"], check=True)  # on that release's NumPy 1
    runs = ["flwr_legacy", {"framework": "flwr_legacy", "python": "flwr==1.12.0", "engine": "simulator"}]
    assert command(tmp_path, "diff", write_config(tmp_path, runs=runs), env=home).returncode == 0
    new, old = (run.versions for run in read_report(tmp_path / "reports" / "test_run.json").runs)
    assert (old["flwr"], old["torch"]) == ("1.12.0", new["torch"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("conda"), reason="needs conda")
def test_snakemake_runs_a_cell_in_its_conda_environment(tmp_path):
    config, home = write_config(tmp_path, runs=["pfl"]), {"FLTEST_ENVS": str(tmp_path / "none")}
    done = snakemake(tmp_path, "--cores", 1, "--sdm", "conda", "--configfile", config, env=home)
    assert done.returncode == 0, done.stderr
    assert read_report(tmp_path / "reports" / "test_run.json").runs[0].versions["pfl"] == "0.6.0"
