"""The findings that ship, their root causes, and what the manual and the reports say of them."""

import re
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from helpers import APART, ROOT, case

from fltest.config.environments import environment_for, folder_of
from fltest.testing.known import KNOWN_FILE, known_findings

FINDINGS = known_findings()
CAUSES = {one.root_cause.id: one.root_cause for one in FINDINGS.values()}
COUNTS = Counter(cause.verdict for cause in CAUSES.values())


def explained_by(cause):
    return [one for one in FINDINGS.values() if one.root_cause == cause]


def section(name):
    return (ROOT / "docs" / "findings.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]


def test_the_readme_counts_only_confirmed_root_causes():
    confirmed = len(CAUSES) - COUNTS["unconfirmed bug"]
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert f"[{confirmed} root causes]" in readme
    assert f"{COUNTS['bug']} bugs, {COUNTS['hazard']} hazards and {COUNTS['documented choice']} choices" in readme


def test_a_root_cause_explains_findings_of_one_framework():
    assert tomllib.loads(KNOWN_FILE.read_text("utf-8"))["root_causes"].keys() == CAUSES.keys()
    assert [key for key, cause in CAUSES.items() if len({one.release for one in explained_by(cause)}) > 1] == []


def test_a_documented_choice_says_where_it_is_documented():
    assert [key for key, one in CAUSES.items() if bool(one.documented) != (one.verdict == "documented choice")] == []


@pytest.mark.parametrize("package", [case(name, name) for name in ("flwr", "nvflare", *APART)])
def test_a_root_cause_names_functions_of_the_installed_framework(package):
    environment = environment_for(package, None)
    folders = [*(folder_of(environment).glob("lib/*/site-packages") if environment else ()), *map(Path, sys.path)]
    folder = next(folder for folder in folders if (folder / package).is_dir())
    places = [place.split(":") for cause in CAUSES.values() for place in cause.code if place.startswith(f"{package}/")]
    assert places
    assert [(file, name) for file, name in places if f"def {name}(" not in (folder / file).read_text("utf-8")] == []


def test_a_report_says_that_a_feature_is_a_preview_only_where_that_feature_ran():
    finding = FINDINGS["flower_key_order"]
    assert finding.line("krum", "fixed_clipping").endswith("Flower labels its differential privacy a preview.")
    assert "preview" not in finding.line("krum")
    assert finding.preview.source in section("What to know about some findings")


def test_every_finding_in_flowers_privacy_code_names_the_preview():
    about_privacy = {
        key for key, one in FINDINGS.items() if key.startswith("flower") and re.search("clipping|LocalDp", one.where)
    }
    assert about_privacy == {key for key, one in FINDINGS.items() if one.preview}


def test_a_report_says_that_a_finding_is_unconfirmed():
    assert "(nvflare_cuda_checkpoint, an unconfirmed bug)" in FINDINGS["nvflare_cuda_checkpoint"].line("fedavgm")
