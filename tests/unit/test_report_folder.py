"""FLTest replaces or deletes only what it wrote itself for the same subject."""

import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES

from fltest.reporting.folder import PAGES_GROUP, ReportFolder, hunt_subject, subject_of

REPORTS = Path("reports")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(subject, name="app", content="{}"):
    folder = ReportFolder(REPORTS, name, subject)
    folder.write(Path(f"{folder.stem}_run.json"), content, "run")
    folder.write(folder.page(".csv"), content, PAGES_GROUP)
    return folder


def names():
    return sorted(path.name for path in REPORTS.glob("[!.]*"))


def test_each_subject_keeps_its_own_name():
    stems = [written(subject).stem for subject in ("app a", "app b", "app a", "hunt", "app b")]
    assert stems == ["reports/app", "reports/app-2", "reports/app", "reports/app-3", "reports/app-2"]
    written("app b").withdraw("run", PAGES_GROUP)
    assert names() == ["app-3.csv", "app-3_run.json", "app.csv", "app_run.json"]
    assert written("app c").stem == "reports/app-2"


@pytest.mark.parametrize("is_edit", [False, True])
def test_a_page_of_the_users_stays_and_is_named(is_edit):
    written("app a") if is_edit else REPORTS.mkdir()
    (REPORTS / "app.csv").write_text("mine")
    folder = written("app a", content="new")
    assert list(folder.notices()) == [
        "reports/app.csv is not as FLTest wrote it and stays, so that page is reports/app.2.csv"
    ]
    folder.withdraw("run", PAGES_GROUP)
    assert (names(), (REPORTS / "app.csv").read_text()) == (["app.csv"], "mine")


@pytest.mark.parametrize("name", ["app_run.json", "app_audit/notes.txt"])
def test_a_report_or_a_folder_of_the_users_takes_the_name(name):
    (REPORTS / name).parent.mkdir(parents=True)
    (REPORTS / name).write_text("[1]")
    assert (written("app a").stem, (REPORTS / name).read_text()) == ("reports/app-2", "[1]")


def test_a_link_in_place_of_a_page_is_left_alone():
    written("app a")
    (REPORTS / "app.csv").rename("mine.csv")
    (REPORTS / "app.csv").symlink_to("../mine.csv")
    written("app a", content="new")
    assert (REPORTS / "app.csv").read_text() == "{}"


def test_a_subject_is_the_same_after_its_project_has_moved():
    assert subject_of("app", "one/app", Path("one/reports")) == subject_of("app", "two/app/", Path("two/reports"))
    assert len({hunt_subject(name, REPORTS) for name in (None, "a.py:Mine", "./a.py:Mine", "b.py:Mine")}) == 3


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_reports_that_a_release_stored_belong_to_their_config(version):
    shutil.copytree(FIXTURES / version / "reports", REPORTS)
    (REPORTS / "stored.csv").write_text("run_id,run_name,framework", "utf-8-sig")
    (REPORTS / "stored.html").write_text("<title>Notes</title>")
    assert ReportFolder(REPORTS, "stored", "hunt").stem == "reports/stored-2"
    ReportFolder(REPORTS, "stored", subject_of("config", "stored.yaml", REPORTS)).withdraw("run", PAGES_GROUP)
    left = [name for name in names() if name.startswith("stored")]
    assert left == ["stored.html", "stored_differential.json", "stored_metamorphic.json"]
