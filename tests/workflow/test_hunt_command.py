import csv
import subprocess
import sys

import pytest
from helpers import command, write_config

import fltest
from fltest.cli import main


def test_a_hunt_reports_is_cached_and_writes_a_deleted_reproducer_again(tmp_path):
    flags = ("hunt", "--framework", "flower", "--strategy", "median", "--name", "my hunt")
    done = command(tmp_path, *flags)
    assert done.returncode == 1
    assert "known in Flower 1.42 (flower_median_nan, a bug)" in done.stdout
    ordinary, *others = fltest.read_report(tmp_path / "reports" / "my hunt_hunt.json").outcomes
    assert all("known" in outcome.evidence for outcome in others)
    hostile = next(outcome for outcome in others if "flower_median_nan" in outcome.evidence["known"])
    assert (ordinary.status, hostile.test_type, hostile.evidence["cause"]) == ("PASS", "audit", "not_withstood")
    assert "not_withstood" in (tmp_path / "reports" / "my hunt.junit.xml").read_text()
    assert "flower_median_nan" in (tmp_path / "reports" / "my hunt.html").read_text()
    with (tmp_path / "reports" / "my hunt.csv").open(encoding="utf-8-sig") as file:
        assert [row["strategy"] for row in csv.DictReader(file)] == ["median"]
    (record,) = tmp_path.glob("results/cells/*/metrics.json")
    written, script = record.stat().st_mtime_ns, tmp_path / hostile.evidence["reproducer"]
    script.unlink()
    assert command(tmp_path, *flags).returncode == 1
    assert (record.stat().st_mtime_ns, script.exists()) == (written, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--framework", "flowr"], "--framework: unknown framework 'flowr'; did you mean 'flwr'?"),
        (["--strategy", "bulian"], "did you mean 'bulyan'?"),
        (["--seed", "x"], "--seed: must be a valid integer"),
        (["--name", "a/b"], "--name: it names files"),
        (["--implementation", "Mine"], "--implementation: write my_strategy.py:Mine, not 'Mine'"),
        (["--implementation", "absent.py:Mine"], "absent.py"),
    ],
)
def test_a_wrong_flag_is_named_before_anything_runs(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["hunt", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_shrink_writes_a_reproducer_for_a_failure_found_by_training(tmp_path):
    assert command(tmp_path, "shrink", write_config(tmp_path, strategy="fedadam", runs=["flwr"])).returncode == 0
    (script,) = tmp_path.glob("reports/reproducers/test_shrunk_1_*bias_correction.py")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
