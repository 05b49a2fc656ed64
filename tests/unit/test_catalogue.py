"""The catalogue of causes, and all that comes from it."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, config_of

from fltest import ConfigError
from fltest.cli import main
from fltest.commands.selftest import FAULTS
from fltest.reporting.catalogue import catalogue
from fltest.testing.known import known_findings

NEW_CHECK = """
from fltest._base.causes import Cause
from fltest.checks._check import RoundCheck

LONELY = Cause("lonely", "One client replied.", "Nothing is federated.", "Add a client.")


class Company(RoundCheck):
    order, stage = 90, "participation"

    def look_at(self, round):
        if len(round.replies) == 1:
            yield self.finding(round, LONELY, "only one client replied")
"""
USE_OF_IT = """
import fltest, fltest.cli
recorder = fltest.Recorder("trace")
recorder.initial([1.0]), recorder.reply(1, 0, [1.0], [2.0], 1), recorder.aggregate(1, [2.0])
print(fltest.cli.main(["audit", "trace"]), fltest.cli.main(["explain", "lonely"]))
"""


def test_every_entry_is_three_whole_sentences():
    texts = [text for cause in catalogue().values() for text in (cause.means, cause.matters, cause.fix)]
    assert [text for text in texts if not (text.endswith(".") and len(text.split()) > 2 and "|" not in text)] == []


def test_every_cause_that_the_project_names_is_in_it():
    named = {cause for _, _, cause in FAULTS.values()}
    named |= {cause for one in known_findings().values() for cause in one.causes}
    assert named - catalogue().keys() == set()


@pytest.mark.parametrize("written", ["counts_mispaired", "Counts-Mispaired", "aggregation/counts_mispaired"])
def test_a_cause_is_explained(capsys, written):
    assert main(["explain", written]) == 0
    cause, out = catalogue()["counts_mispaired"], capsys.readouterr().out
    assert all(text in out for text in (cause.means, cause.matters, cause.fix))


def test_a_crash_is_explained_and_an_unknown_cause_is_refused(capsys):
    assert main(["explain", "crash: OSError in a/b"]) == 0
    assert main(["explain", "metrics_unweighted"]) == 2
    assert "did you mean 'metric_unweighted'" in capsys.readouterr().err


def test_an_expected_cause_must_exist():
    def expecting(cause):
        entry = {"framework": "flwr", "strategy": "fedavgm", "cause": cause, "reason": "known"}
        return config_of(testing={"expected": [entry]}).testing.expected[0].cause

    assert expecting("momentum_forgotten") == "momentum_forgotten"
    with pytest.raises(ConfigError, match="did you mean 'unweighted'"):
        expecting("unwieghted")
    with pytest.raises(ConfigError, match="`fltest explain` lists"):
        expecting("xyz")


def test_a_new_check_with_its_cause_is_one_file(tmp_path):
    shutil.copytree(ROOT / "fltest", tmp_path / "fltest", ignore=shutil.ignore_patterns("bundled"))
    (tmp_path / "fltest" / "checks" / "company.py").write_text(NEW_CHECK)
    out = subprocess.run([sys.executable, "-c", USE_OF_IT], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "round 1, participation: only one client replied" in out
    assert "next: add a client (`fltest explain lonely`)" in out
    assert out.endswith("How to fix it: Add a client.\n1 0\n")
