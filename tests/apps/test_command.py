"""`fltest audit APP`, and an app as a cell of a config."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import yaml
from guarded import PASSED
from helpers import FLOWER_APP, NUMPY_APP, command, config_of, data_of, edited_copy, processes_under, specs_of
from safetensors.numpy import load_file

from fltest import ConfigError, read_report
from fltest.cli import main
from fltest.pipeline.plan import Plan

TRAIN = "    received = message"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return edited_copy(NUMPY_APP, tmp_path / "apps" / "my [app]", {})


def audit(*flags):
    status = main(["audit", "apps/my [app]", *flags])
    return status, read_report("reports/my [app]_audit.json")


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_one_command_writes_the_reports_and_leaves_the_app_alone(folder, tmp_path, capsys):
    (folder.parent / "size.txt").write_text("40")
    edited_copy(NUMPY_APP, folder, {"client.py": {"(40 +": "(int(open('../size.txt').read()) +"}})
    before = listing(folder.parent)
    status, report = audit(
        "--nodes=3", "--rounds=2", "--run-config", "lr=0.1 strategy='Checkpointing( )'", "--keep-trace"
    )
    assert (status, report.summary["FAIL"], listing(folder.parent)) == (0, 0, before)
    assert report.runs[0].params == {
        **{"app": "apps/my [app]", "num_clients": 3, "num_rounds": 2, "seed": 786, "strategy": "Checkpointing"},
        **{"run_config.lr": 0.1, "run_config.strategy": "Checkpointing( )"},
    }
    assert PASSED in capsys.readouterr().out
    assert "the global model is used" in data_of((tmp_path / "reports" / "my [app].html").read_text())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["apps", "reports"]
    assert main(["audit", "reports/my [app]_audit/trace"]) == 0


def test_reports_inside_the_app_are_no_part_of_it(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert [main(["audit", ".", "-o", "out"]) for _ in range(2)] == [0, 0]


def test_a_failed_probe_fails_the_run_everywhere(folder, tmp_path, capsys):
    edited_copy(NUMPY_APP, folder, {"client.py": {'context.node_config["partition-id"]': "0"}})
    status, report = audit()
    assert (status, [cause.cause for cause in report.causes]) == (1, ["app/same_data"])
    assert "✓ PASS" not in capsys.readouterr().out.split("audit: ")[0]
    assert (tmp_path / "reports" / "my [app].junit.xml").read_text().count("<failure") == 1


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"client.py": {"def shard(": "def shard(("}}, "client.py, line 10: SyntaxError"),
        ({"client.py": {TRAIN: f"    1 / 0\n{TRAIN}"}}, "client.py, line 30, in train: ZeroDivisionError"),
        ({"client.py": {TRAIN: f"    raise SystemExit(3)\n{TRAIN}"}}, "line 30, in train: SystemExit"),
        ({"client.py": {TRAIN: f"    __import__('ctypes').string_at(0)\n{TRAIN}"}}, "line 30, in train: client"),
        ({"client.py": {"return Message(RecordDict(content), reply_to=message)": ""}}, "return a Message"),
        ({"server.py": {'["lr"]': '["rate"]'}}, "server.py, line 12, in main: KeyError"),
        ({"server.py": {"chosen.start(": "print(0)  # "}}, "no client had answered its server"),
        ({"pyproject.toml": {"client:app": "klient:app"}}, "the app has no module klient"),
        ({"pyproject.toml": {"client:app": "server:app"}}, "has no ClientApp called app"),
    ],
)
def test_a_broken_app_is_named_by_its_own_line(app, edits, said):
    assert said in app(NUMPY_APP, edits, num_clients=2).error


@pytest.mark.parametrize(
    ("edits", "words", "said"),
    [
        ({"client.py": {"import numpy": "import absent"}}, [], "client.py, line 3: ModuleNotFoundError"),
        ({"client.py": {"import numpy": "from flwr import absent; import numpy"}}, [], "cannot import name 'absent'"),
        ({}, ["--nodes=2", "--run-config", "strategy=FedAvg(min_train_nodes=3)"], "FedAvg waits for 3 nodes"),
        ({}, ["--run-config", "lrr=1"], "the app has no 'lrr'"),
    ],
)
def test_what_could_not_run_is_no_failure_and_leaves_the_last_reports(folder, tmp_path, capsys, edits, words, said):
    def reports():
        return {path: path.read_bytes() for path in tmp_path.glob("reports/**/[!.]*.*") if "attempt" not in path.parts}

    assert audit("--rounds=1")[0] == 0
    before = reports()
    edited_copy(NUMPY_APP, folder, edits)
    assert (main(["audit", "apps/my [app]", *words]), reports()) == (2, before)
    assert said in capsys.readouterr().err


def test_two_apps_of_one_name_and_a_file_of_the_users_are_all_kept(folder, tmp_path):
    other = edited_copy(NUMPY_APP, tmp_path / "other" / folder.name, {})
    (tmp_path / "reports").mkdir()
    (mine := tmp_path / "reports" / "my [app].csv").write_text("mine")
    assert [main(["audit", str(app), "--rounds=1"]) for app in (folder, other)] == [0, 0]
    reports = map(read_report, sorted(tmp_path.glob("reports/*_audit.json"), reverse=True))
    assert ([report.runs[0].params["app"] for report in reports], mine.read_text()) == (
        [str(folder), str(other)],
        "mine",
    )


def test_the_app_gets_its_secrets_and_nothing_else_does(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "secret-in-variable")
    leak = (
        "print(*context.run_config.values(), __import__('os').environ); raise ValueError(context.run_config['token'])"
    )
    edits = {"lr = 0.2": "lr = 0.2\ntoken = ''\npassword = 'secret-in-file'"}
    check = "assert context.run_config['token'] == 'secret-in-' + 'flag'"
    edited_copy(NUMPY_APP, folder, {"client.py": {TRAIN: f"    {check}; {leak}\n{TRAIN}"}, "pyproject.toml": edits})
    status, report = audit("--run-config", "token=secret-in-flag")
    assert (status, report.runs[0].error.endswith("ValueError: ***")) == (1, True)
    texts = [file.read_text() for file in (tmp_path / "reports").rglob("*") if file.is_file()]
    texts += [*capsys.readouterr(), data_of((tmp_path / "reports" / "my [app].html").read_text())]
    assert re.findall(r"secret-in-\w+", "".join(texts)) == []


def test_a_hang_is_named_and_leaves_no_process(app, tmp_path):
    hang = f"    import subprocess as s; s.run(['sleep', '999'], cwd={str(tmp_path)!r}, start_new_session=True)\n"
    error = app(NUMPY_APP, {"client.py": {TRAIN: hang + TRAIN}}, timeout=5).error
    assert error.startswith("client.py, line 30, in train: timed out after 5 s")
    assert [process.pid for process in processes_under(tmp_path)] == [os.getpid()]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["apps"], "did you mean apps/my [app]?"),
        (["absent"], "cannot open absent"),
        (["apps/my [app]", "--run-config", "rl=1"], "the app has no 'rl'"),
        (["apps/my [app]", "--run-config", "lr=fast"], "lr must be a number"),
        (["apps/my [app]", "--run-config", "lr = 1"], "write key=value"),
        (["apps/my [app]", "--python", "absent/python"], "cannot run a cell"),
        (["apps/my [app]", "--strategy", "fedaverage"], "did you mean 'fedavg'"),
        (["apps/my [app]", "--strategy", "absent.py:Mine"], "absent.py does not exist"),
        (["apps/my [app]", "--epsilon", "0"], "epsilon: must be greater than 0"),
        (["apps/my [app]", "--delta", "1e5"], "delta: must be less than 1"),
        (["apps/my [app]", "--timeout", "soon"], "timeout: must be a valid number"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(words, said, capsys):
    assert main(["audit", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_an_environment_without_fltest_serves(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in path.name.lower() for word in ("fltest", "safetensors", "psutil", "torch", "snakemake")):
            (packages / path.name).symlink_to(path)
    assert subprocess.run(["env/bin/python", "-c", "import fltest"], capture_output=True).returncode
    status, report = audit("--python", "env/bin/python")
    assert (status, report.summary["PASS"]) == (0, 14)


def test_a_flower_that_is_too_old_is_no_failure_of_the_app(tmp_path, monkeypatch, capsys):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "sitecustomize.py").write_text("import sys; sys.modules['flwr.client'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
    assert main(["audit", "apps/my [app]"]) == 2
    assert "it audits apps on flwr 1.5 or later" in capsys.readouterr().err


def test_lists_of_a_run_config_are_expanded_with_the_apps_own_types():
    runs = [{"app": str(FLOWER_APP), "run_config": {"local-epochs": ["1", "3"]}}, "reference"]
    specs = specs_of(run_config={"lr": ["0.1", "1e-1", "1"]}, runs=runs)
    assert {spec.run_config for spec in specs if spec.app} == {
        (("local-epochs", epochs), ("lr", lr)) for epochs in (1, 3) for lr in (0.1, 1.0)
    }
    assert len({spec.run_id for spec in specs}) == 5


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"runs": [{"app": str(FLOWER_APP), "model_name": "MLP"}]}, "model_name: it has no effect on the app"),
        ({"runs": [{"app": str(FLOWER_APP), "framework": "nvflare"}]}, "runs on flwr, not nvflare"),
        ({"runs": [{"app": str(FLOWER_APP), "name": "nvflare"}]}, "named after nvflare"),
        ({"runs": [{"app": str(FLOWER_APP)}], "run_config": {"lr": ["1", "x"]}}, "lr must be a number"),
        ({"run_config": {"lr": "1"}}, "only an app has one"),
    ],
)
def test_a_config_that_misdescribes_an_app_is_refused(keys, said):
    with pytest.raises(ConfigError, match=said):
        specs_of(**keys)


def test_code_from_outside_the_app_is_noted_for_the_cache(folder, cell, tmp_path):
    (tmp_path / "library.py").touch()
    imports = f"import sys; sys.path.append({str(tmp_path)!r}); import library, numpy"
    edited_copy(NUMPY_APP, folder, {"client.py": {"import numpy": imports}})
    (planned,) = Plan(config_of(tmp_path, runs=[{"app": str(folder), "num_rounds": 1}]), "run").grid
    planned.lay_out()
    assert cell.run(Path(planned.folder)) == 0
    assert "library.py" in planned.stored().imported


@pytest.mark.parametrize(
    ("reading", "change"),
    [
        ("np.load('../data/rows.npy')", "content"),
        ("np.load('large.npy', mmap_mode='r')", "content"),
        ("__import__('ctypes').CDLL(None).fopen(b'../data/rows.npy', b'r')", "content"),
        ("__import__('subprocess').run(['cat', '../data/rows.npy'], capture_output=True)", "content"),
        ("np.load(__import__('os').path.realpath('../linked.npy'))", "link"),
        ("__import__('os').listdir('../data')", "new"),
        ("__import__('os').path.exists('../data/new')", "new"),
    ],
)
def test_a_cell_is_cached_only_while_what_it_read_is_unchanged(folder, tmp_path, cell, reading, change):
    edited_copy(NUMPY_APP, folder, {"client.py": {TRAIN: f"    {reading}\n{TRAIN}"}})
    (data := folder.parent / "data").mkdir()
    for file in (data / "rows.npy", data / "unread.npy", folder / "large.npy"):
        np.save(file, np.zeros(2**20))
    (folder.parent / "linked.npy").symlink_to("data/rows.npy")

    def planned():
        return Plan(config_of(tmp_path, runs=[{"app": str(folder), "num_rounds": 1}]), "run").grid[0]

    planned().lay_out()
    assert cell.run(Path(planned().folder)) == 0
    np.save(data / "unread.npy", np.ones(2**20))
    (data / "rows.npy").touch()
    assert planned().is_cached()
    if change == "link":
        (folder.parent / "linked.npy").unlink()
        (folder.parent / "linked.npy").symlink_to("data/unread.npy")
    if change == "new":
        (data / "new").touch()
    for file in (data / "rows.npy", folder / "large.npy") if change == "content" else ():
        before = file.stat()
        np.save(file, np.ones(2**20))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not planned().is_cached()


def test_an_app_is_fuzzed_repeated_and_cached_by_its_source(folder):
    config = {"run_config": {"lr": [0.1, 0.2]}, "runs": [{"app": "."}], "testing": {"determinism": {"enabled": True}}}
    (folder / "grid.yaml").write_text(yaml.safe_dump(config))
    done = command(folder, "diff", "grid.yaml")
    assert (done.returncode, done.stdout.count("weights bit-identical")) == (0, 2), done.stdout + done.stderr
    (folder / "grid.yaml").write_text(yaml.safe_dump(config) + "# a comment")
    assert "4 cached, 0 to train" in command(folder, "plan", "grid.yaml").stdout
    (folder / "mods.py").write_text("")
    assert "0 cached, 4 to train" in command(folder, "plan", "grid.yaml").stdout


def test_a_large_models_failure_is_told_while_it_runs_and_its_round_is_kept_whole(folder, capsys):
    table = "np.float32(received[2] + np.random.random(received[2].shape))"
    changes = {
        "server.py": {"(8,))": "(8,), (2100, 2000))"},
        "client.py": {
            TRAIN: f"    __import__('time').sleep(0.4)\n{TRAIN}",
            "ArrayRecord(trained)": f"ArrayRecord([*trained, {table}])",
        },
    }
    edited_copy(NUMPY_APP, folder, changes)
    status, report = audit("--rounds=3", "--strategy=fedavg", "--run-config", "strategy='FedTrimmedAvg(beta=0)'")
    assert (status, {one.cause for one in report.runs[0].audit.findings}) == (1, {"unweighted"})
    told = capsys.readouterr().err
    assert told.count("failing so far: unweighted, round 1") == 1
    assert re.search(r"^(round \d/3|checking: )", told, re.MULTILINE)
    kept = {file.stem: load_file(file)["2"] for file in Path(report.runs[0].folder, "failing_round").iterdir()}
    assert np.allclose(
        kept["expected_global"], (40 * kept["client_0_sent"] + 65 * kept["client_1_sent"]) / 105, atol=1e-6
    )


def test_a_disk_that_is_too_small_is_an_error_after_the_first_replies(folder, capsys):
    small = "import shutil\nshutil.disk_usage = lambda path, real=shutil.disk_usage: real(path)._replace(free=20_000)\n"
    edited_copy(NUMPY_APP, folder, {"server.py": {"app = ": f"{small}app = "}})
    assert main(["audit", "apps/my [app]"]) == 2
    assert re.search(r"could not run: auditing 2 replies .* set TMPDIR", capsys.readouterr().err)
