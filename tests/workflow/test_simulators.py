"""The real simulators: Flower on Ray, and NVFlare's."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import BIN, FIXTURES, ROOT, TINY, processes_under, specs_of, wait_until, write_config

from fltest import read_report
from fltest.pipeline.launcher import Launcher

HOOKS = {"attacks": [{"name": "backdoor", "target_clients": [0]}], "defenses": ["gradient_noise"]}


@pytest.fixture(scope="module")
def three_way(tmp_path_factory):
    """One run through `snakemake`, with an empty home and, where strace is installed, its connections traced."""
    folder = tmp_path_factory.mktemp("three way")
    for name in ("home", "modules"):
        (folder / name).mkdir()
    witness = {"name": f"{FIXTURES}/misbehave.py:Witness", "params": {"folder": str(folder / "modules")}}
    runs = [
        {"framework": name, "engine": engine} for name in ("flwr", "nvflare") for engine in ("simulator", "inprocess")
    ]
    config = write_config(
        folder,
        model_name="LeNetBN",
        strategy="fedprox",
        attacks=[*HOOKS["attacks"], witness],
        defenses=HOOKS["defenses"],
        runs=["reference", *runs],
        testing={"differential": {"metric": "gm_weight_sum", "tolerance": 0.001}},
    )
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-e", "signal=none", "-o", "connections"]
    words = [BIN / "snakemake", "--snakefile", ROOT / "Snakefile", "--cores", "8", "--configfile", config]
    # Snakemake's SLURM plugin runs `scontrol`, which without a config asks DNS for a controller.
    private = {"HOME": folder / "home", "XDG_CACHE_HOME": folder / "snakemake cache", "SLURM_CONF": os.devnull}
    done = subprocess.run(
        [*(trace if shutil.which("strace") else []), *words],
        cwd=folder,
        env={**os.environ, **private},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.xdist_group("three_way")
def test_the_frameworks_agree_and_both_engines_give_the_same_bits(three_way):
    report = read_report(three_way / "reports" / "test_differential.json")
    assert report.summary == {"PASS": 6, "FAIL": 0, "SKIP": 0}
    assert [run.engine for run in report.runs] == ["loop", *["simulator", "inprocess"] * 2]
    _, flower, flower_in_process, nvflare, nvflare_in_process = (run.history for run in report.runs)
    assert flower == flower_in_process
    assert nvflare == nvflare_in_process
    assert set(flower[2]) >= {"accuracy", "loss", "gm_weight_sum", "weights_digest"}


@pytest.mark.xdist_group("three_way")
def test_clients_ran_in_processes_of_their_own_without_the_slow_imports(three_way):
    processes = [set(json.loads(file.read_text())) for file in (three_way / "modules").iterdir()]
    assert sum("ray.actor" in modules for modules in processes) == 1
    assert sum("nvflare.private.fed.client.client_runner" in modules for modules in processes) >= 3
    assert not any(modules & {"torchvision", "torch._dynamo", "pandas"} for modules in processes)


@pytest.mark.xdist_group("three_way")
def test_nothing_is_written_in_the_home_folder(three_way):
    assert not list((three_way / "home").iterdir())


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.xdist_group("three_way")
def test_nothing_beyond_loopback_is_contacted(three_way):
    addresses = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (three_way / "connections").read_text())
    )
    assert addresses
    # NVFlare looks up its own address by connecting a UDP socket to this one; it sends nothing.
    assert addresses - {"10.255.255.255"} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "strategy"), [("flwr_legacy", "krum"), ("nvflare", "fedavgm")])
def test_the_legacy_api_and_the_fedopt_recipe_give_the_same_bits_on_both_engines(cell, framework, strategy):
    keys = {**HOOKS, "strategy": strategy, "num_clients": 4 if strategy == "krum" else 2}
    record = cell(framework, engine="simulator", **keys)
    assert (record.error, record.audit.finding) == (None, None)
    assert record.history == cell(framework, **keys).history


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["flwr", "flwr_legacy", "nvflare"])
def test_sampling_failures_and_evaluation_give_the_same_bits_on_both_engines(cell, framework):
    keys = {"num_clients": 5, "clients_per_round": 3, "num_rounds": 3, "failure_rate": 0.2, "metrics": ["federated"]}
    record = cell(framework, engine="simulator", **keys)
    assert (record.error, record.stopped, record.audit.findings) == (None, None, [])
    digests = [[one["weights_digest"] for one in some.history.values()] for some in (record, cell(framework, **keys))]
    assert digests[0] == digests[1]


@pytest.mark.slow
def test_a_ray_that_times_out_at_its_start_is_started_again(cell):
    record = cell("misbehave.py:ray_is_slow_once", engine="simulator")
    assert (record.error, record.audit.finding) == (None, None)
    assert "Failed to get node info" in (cell.folder / "cell.log").read_text()


ERRORS = {"raises": "the client broke", "dies": "client 0 died in round 2", "hangs": "round 2, at client 0"}


def misbehaving(framework, how, note, timeout):
    attack = {"name": "misbehave.py:Client", "params": {"how": how, "note": str(note)}}
    return specs_of(
        **TINY | {"engine": "simulator", "num_clients": 1}, attacks=[attack], timeout=timeout, runs=[framework]
    )[0]


def assert_nothing_is_left(note):
    scratch = Path(note.read_text())
    assert not processes_under(scratch)
    assert not scratch.exists()


@pytest.mark.parametrize(
    ("framework", "how"),
    [
        ("flwr", "dies"),
        ("nvflare", "raises"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in (("flwr", "raises"), ("nvflare", "dies"))),
        *(pytest.param("flwr_legacy", how, marks=pytest.mark.slow) for how in ("raises", "dies")),
        *(pytest.param(name, "hangs", marks=pytest.mark.slow) for name in ("flwr", "flwr_legacy", "nvflare")),
    ],
)
def test_a_client_that_goes_wrong_fails_the_cell_and_leaves_no_process(cell, tmp_path, framework, how):
    record = cell.of_spec(misbehaving(framework, how, tmp_path / "note", timeout=40 if how == "hangs" else 200))
    assert ERRORS[how] in record.error
    assert_nothing_is_left(tmp_path / "note")


@pytest.mark.parametrize("framework", [pytest.param("flwr", marks=pytest.mark.slow), "nvflare"])
def test_an_interrupted_cell_leaves_no_process_and_no_record(cell, tmp_path, framework):
    note, launcher = tmp_path / "note", Launcher()
    folder = cell.lay_out(misbehaving(framework, "hangs", note, timeout=200))
    with ThreadPoolExecutor() as pool:
        status = pool.submit(launcher.run, folder)
        scratch = wait_until(lambda: note.exists() and note.read_text())
        assert len(processes_under(scratch)) > 2
        launcher.stop_all()
        assert status.result() == 130
    assert_nothing_is_left(note)
    assert not list(folder.glob("[mf]*.json"))
