"""What trains again, and what does not."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import FIXTURES, ROOT, TINY, command, config_of, snakemake, write_config

from fltest import read_cell, read_report
from fltest.core.config import ConfigError
from fltest.pipeline.fingerprint import Fingerprints
from fltest.pipeline.plan import Plan

RUNS = ["reference", "flwr"]


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("results/*/*/metrics.json")}


def trained(folder, action):
    before = stamps(folder)
    done = action()
    return done, sum(before.get(file) != stamp for file, stamp in stamps(folder).items())


def test_only_what_changed_is_trained(tmp_path):
    def diff(*flags, **keys):
        config = write_config(tmp_path, **{"runs": RUNS, **keys})
        done, count = trained(tmp_path, lambda: command(tmp_path, "diff", config, *flags))
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stderr == ""
        return count

    assert diff(data_distribution="iid", dirichlet_alpha=[0.1, 1]) == 2
    report = json.loads((tmp_path / "reports" / "test_differential.json").read_text())
    assert set(report) >= {"title", "timestamp", "format_version", "summary", "mode", "metric", "tolerance"}
    assert set(report["outcomes"][0]) >= {"test_type", "name", "status", "detail", "evidence"}
    assert set(report["runs"][0]) >= {
        "run_id",
        "run_name",
        "framework",
        "status",
        "error",
        "duration_seconds",
        "params",
    }
    assert [run["final"] == run["history"]["2"] for run in report["runs"]] == [True, True]

    shutil.rmtree(tmp_path / ".snakemake")
    assert diff(data_distribution="iid", runs=RUNS[::-1], testing={"differential": {"tolerance": 0.3}}) == 0
    assert read_report(tmp_path / "reports" / "test_differential.json").tolerance == 0.3

    damaged = next(iter(stamps(tmp_path)))
    damaged.write_bytes(damaged.read_bytes()[:200])
    shutil.rmtree(tmp_path / "results" / "data")
    assert diff(data_distribution=["iid", "dirichlet"]) == 1 + 2
    assert read_cell(damaged).status == "success"
    assert "4 cached, 0 to train" in command(tmp_path, "plan", "test.yaml").stdout

    done, count = trained(tmp_path, lambda: snakemake(tmp_path, "--cores", 2, "--configfile", "test.yaml"))
    assert (done.returncode, count) == (0, 0)
    assert done.stdout.endswith("PASS: 6 PASS\nreport: reports/test.html\n")
    assert diff("--fresh", data_distribution="iid") == 2


def test_a_crash_stops_no_other_cell_outlives_no_pass_and_is_tried_again(tmp_path):
    fixed = tmp_path / "fixed"
    attack = {"name": f"{FIXTURES}/misbehave.py:Client", "params": {"how": "raises", "unless": str(fixed)}}
    config = write_config(tmp_path, runs=[*RUNS, {"name": "fragile", "attacks": [attack]}])
    fixed.touch()
    assert command(tmp_path, "diff", config).returncode == 0

    fixed.unlink()
    done = command(tmp_path, "run", config, "--fresh")
    assert done.returncode == 1
    assert "the client broke" in done.stdout
    assert "/cell.log" in done.stdout
    assert not (tmp_path / "reports" / "test_differential.json").exists()
    report = read_report(tmp_path / "reports" / "test_run.json")
    assert [run.status for run in report.runs] == ["success", "success", "failed"]
    assert "<title>FAIL" in (tmp_path / "reports" / "test.html").read_text()

    fixed.touch()
    done, count = trained(tmp_path, lambda: command(tmp_path, "run", config))
    assert (done.returncode, count) == (0, 1)


def test_a_repeat_has_another_hash_seed_and_a_failed_check_exits_1_from_snakemake_each_time(tmp_path):
    testing = {"determinism": {"metric": "gm_weight_sum"}}
    config = write_config(tmp_path, attacks=[f"{FIXTURES}/misbehave.py:HashOrder"], testing=testing)
    for expected in (2, 0):
        done, count = trained(tmp_path, lambda: snakemake(tmp_path, "--cores", 2, "--configfile", config))
        assert (done.returncode, count) == (1, expected)
        outcome = read_report(tmp_path / "reports" / "test_determinism.json").outcomes[0]
        assert (outcome.status, outcome.evidence["first_differing_round"]) == ("FAIL", 2)


def test_damaged_data_is_prepared_again_and_two_runs_at_once_train_a_cell_once(tmp_path):
    assert command(tmp_path, "run", write_config(tmp_path)).returncode == 0
    (file,) = tmp_path.glob("results/data/*/x_train.npy")
    whole = file.read_bytes()
    file.write_bytes(whole[:999] + bytes(len(whole) - 999))
    config = write_config(tmp_path, seed=1)
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: command(tmp_path, "run", config), range(2)))
    assert sum("1/1 done" in done.stdout for done in both) == 1
    assert file.read_bytes() == whole
    file.unlink()
    assert command(tmp_path, "run", config, "--fresh").returncode == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["final"].pop("accuracy"),
        lambda record: record["history"]["1"].update(loss="high"),
        lambda record: record["final"].update(accuracy=0.99),
        lambda record: record["params"].pop("model_name"),
        lambda record: record["audit"].pop("finding"),
        lambda record: record.pop("checksum"),
    ],
)
def test_a_record_that_is_not_as_it_was_written_is_not_cached(cell, tmp_path, monkeypatch, damage):
    monkeypatch.chdir(tmp_path)
    (planned,) = Plan(config_of(**TINY), "run").grid
    cell.of_spec(planned.spec)
    file = shutil.copytree(cell.folder, tmp_path / planned.folder) / "metrics.json"
    record = json.loads(file.read_bytes())
    file.write_text(json.dumps(record, indent=4, sort_keys=True), newline="\r\n")
    assert planned.stored()
    damage(record)
    file.write_text(json.dumps(record))
    assert planned.stored() is None


@pytest.mark.slow
def test_a_kept_trace_gives_the_cells_own_verdict_again(tmp_path):
    config = write_config(tmp_path, strategy="fedprox", runs=["flwr"])
    assert command(tmp_path, "run", config).returncode == 0
    assert not list(tmp_path.rglob("*.safetensors"))
    for expected in (1, 0):
        done, count = trained(tmp_path, lambda: command(tmp_path, "run", config, "--keep-trace"))
        assert (done.returncode, count) == (0, expected)
    trace = done.stdout.splitlines()[-1].removeprefix("traces: ")
    assert command(tmp_path, "audit", trace, "--strategy", "fedprox").returncode == 0
    again, cell = (read_report(tmp_path / "reports" / name).runs[0] for name in ("trace_audit.json", "test_run.json"))
    assert again.audit.error_over_bound == cell.audit.error_over_bound
    assert "trained with proximal_mu 0.1, not 0" in command(tmp_path, "audit", trace, "--strategy", "fedavg").stdout


@pytest.mark.slow
def test_snakemakes_own_options_work_and_lose_nothing(tmp_path):
    def run(*flags):
        done = snakemake(tmp_path, "--configfile", write_config(tmp_path, runs=RUNS), "--cores", 2, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def contents():
        return {file: file.read_bytes() for file in [*stamps(tmp_path), *tmp_path.glob("reports/test*")]}

    assert run("--dry-run").count("    output: results/cells/") == 2
    assert "PASS: 3 PASS" in run("--no-hooks")
    before = contents()
    assert len(before) == 2 + 6
    run("--touch", "--forceall")
    assert contents() == before
    assert trained(tmp_path, lambda: run("--forcerun", "pages"))[1] == 0


def test_snakemake_exits_2_for_a_bad_config(tmp_path):
    (tmp_path / "windows.yaml").write_text("num_round: 3\n", "utf-16")
    done = snakemake(tmp_path, "--cores", 1, "--config", "file=windows.yaml")
    assert done.returncode == 2
    assert done.stderr.endswith("windows.yaml: num_round: unknown key; did you mean 'num_rounds'?\n")


def folders(folder, **environment):
    program = (
        "from fltest.config.loading import load_config; from fltest.pipeline.plan import Plan\n"
        "print(*(cell.folder for cell in Plan(load_config('test.yaml'), 'run').grid))"
    )
    return command(folder, "-c", program, program="python", env=environment).stdout.split()


def changed(before, after):
    return [first != second for first, second in zip(before, after, strict=True)]


def test_a_new_flower_version_changes_flowers_cells_only(tmp_path):
    write_config(tmp_path, runs=[*RUNS, "flwr_legacy", "nvflare"])
    (tmp_path / "site" / "flwr-99.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "flwr-99.dist-info" / "METADATA").write_text("Name: flwr\nVersion: 99\n")
    assert changed(folders(tmp_path), folders(tmp_path, PYTHONPATH="site")) == [False, True, True, False]


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ("reporting/terminal.py testing/differential.py pipeline/assessor.py", [False, False]),
        ("frameworks/flower/modern.py", [False, True]),
        ("tasks/learner.py", [True, True]),
    ],
)
def test_an_edit_of_the_source_changes_the_cells_that_run_it(tmp_path, edited, expected):
    write_config(tmp_path, runs=RUNS)
    copy = shutil.copytree(ROOT / "fltest", tmp_path / "site" / "fltest")
    for name in edited.split():
        (copy / name).write_text((copy / name).read_text() + "# edited\n")
    assert changed(folders(tmp_path), folders(tmp_path, PYTHONPATH="site")) == expected


def test_an_edit_of_a_users_file_or_of_the_data_changes_the_cells_that_use_it(tmp_path):
    def names():
        runs = [{"model_name": "a.py:build"}, {"model_name": "b:build"}, {"dataset": "mnist"}]
        config = config_of(tmp_path, **TINY, runs=runs, dataset_cache_path=str(tmp_path))
        return [cell.name for cell in Plan(config, "run").grid]

    (tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for file, text in {"a.py": "from layers import build", "b.py": "", "layers.py": ""}.items():
        (tmp_path / file).write_text(text)
    for place, file in enumerate(["layers.py", "b.py", "MNIST/raw/train-labels-idx1-ubyte"]):
        before = names()
        (tmp_path / file).write_text("build = 1")
        assert changed(before, names()) == [place == other for other in range(3)]


def test_an_edit_of_a_frameworks_source_changes_its_cells_only(tmp_path):
    write_config(tmp_path, runs=[*RUNS, "nvflare"])
    (tmp_path / "site" / "flwr" / "server").mkdir(parents=True)
    (tmp_path / "site" / "flwr" / "__init__.py").touch()
    before = folders(tmp_path, PYTHONPATH="site")
    (tmp_path / "site" / "flwr" / "server" / "fedavg.py").write_text("fixed = True")
    assert changed(before, folders(tmp_path, PYTHONPATH="site")) == [False, True, False]


def test_an_edit_anywhere_in_what_a_users_code_imports_changes_its_cells(tmp_path, monkeypatch):
    files = {
        "elsewhere/mine/__init__.py": "from . import settings",
        "elsewhere/mine/settings.py": "",
        "elsewhere/mine/nets/model.py": "from mine.layers import dense\nimport helper.deep",
        "elsewhere/mine/layers.py": "",
        "elsewhere/helper/__init__.py": "",
        "elsewhere/helper/deep.py": "",
        "config/lone.py": "import mine.nets.model",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # as an editable install does

    def names():
        runs = [{"model_name": name} for name in ("mine.nets.model:build", "lone.py:build", "MLP")]
        return [cell.name for cell in Plan(config_of(tmp_path / "config", **TINY, runs=runs), "run").grid]

    for name, text in files.items():
        before = names()
        (tmp_path / name).write_text(text + "\n# edited")
        assert changed(before, names()) == [name.startswith("elsewhere"), True, False], name


def test_a_file_that_is_loaded_by_name_or_edited_during_the_run_never_answers_from_the_cache(tmp_path):
    (tmp_path / "layers.py").write_bytes((FIXTURES / "models.py").read_bytes())
    (tmp_path / "loader.py").write_text("import importlib\nbuild = importlib.import_module('layers').Plain\n")
    (tmp_path / "restless.py").write_text("open(__file__, 'a').write('#')\nfrom models import Plain\n")
    (tmp_path / "models.py").write_bytes((FIXTURES / "models.py").read_bytes())
    config = write_config(tmp_path, model_name=["loader.py:build", "restless.py:Plain"])
    done = command(tmp_path, "run", config)
    assert (done.returncode, len(stamps(tmp_path))) == (1, 1)
    assert "restless.py was edited while the grid was running" in done.stdout
    assert "1 cached" in command(tmp_path, "plan", config).stdout
    (tmp_path / "layers.py").write_text("# edited")
    assert "0 cached" in command(tmp_path, "plan", config).stdout


def test_another_interpreter_is_probed_and_runs_the_cell(tmp_path):
    (tmp_path / "site" / "flwr-0.5.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "flwr-0.5.dist-info" / "METADATA").write_text("Name: flwr\nVersion: 0.5\n")
    (tmp_path / "site" / "snakemake.py").write_text("raise ImportError")
    python = tmp_path / "old python"
    python.write_text(f"#!/bin/sh\nPYTHONPATH='{tmp_path}/site' exec '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)
    config = write_config(tmp_path, runs=["flwr", {"framework": "flwr", "name": "old", "python": "./old python"}])
    assert command(tmp_path, "diff", config).returncode == 0
    new, old = read_report(tmp_path / "reports" / "test_differential.json").runs
    assert new.versions["flwr"] != old.versions["flwr"] == "0.5"


@pytest.mark.parametrize(("keys", "lacking"), [({"device": "cuda"}, "CUDA"), ({"lora": {"rank": 2}}, "peft")])
def test_a_config_that_needs_more_than_the_conda_environments_have_is_refused(keys, lacking):
    plan = Plan(config_of(**TINY, **keys), "run", fingerprints=Fingerprints(uses_conda=True))
    with pytest.raises(ConfigError, match=f"the conda environment of reference has no {lacking}"):
        plan.check_runnable()


def test_a_config_leaves_the_reports_of_a_hunt_and_the_users_own_pages_alone(tmp_path):
    assert command(tmp_path, "hunt", "--framework=flwr", "--strategy=fedadam", "--rounds=4").returncode == 1
    (tmp_path / "reports" / "hunt-2.csv").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.glob("reports/**/*.*") if file.is_file()}
    done = command(tmp_path, "run", write_config(tmp_path, name="hunt"))
    assert done.stdout.endswith("report: reports/hunt-2.html\n") and any(file.suffix == ".py" for file in before)
    assert {file: file.read_bytes() for file in before} == before
