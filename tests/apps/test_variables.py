"""A cached cell is reused only while the environment variables that its code reads are unchanged."""

from pathlib import Path

from guarded import TRAIN
from helpers import NUMPY_APP, config_of, edited_copy

from fltest.cell.sandbox import ENVIRONMENT
from fltest.pipeline.launcher import Launcher
from fltest.pipeline.plan import Plan
from fltest.records.variables import NO_SETTING

READING = (
    "import os, subprocess; os.environ['DATA_TOKEN'], os.getenv('elif_tpmorp'[::-1].upper()), os.getenv('SHLVL'); "
    "subprocess.run('test $IN_SHELL', shell=True, env=dict(os.environ)); "
    "[name for name in os.environ if name.startswith('TIDES_')]"
)


def test_a_cell_is_cached_only_while_the_variables_that_it_reads_are_unchanged(tmp_path, monkeypatch):
    app = edited_copy(NUMPY_APP, tmp_path / "app", {"client.py": {TRAIN: f"    {READING}\n{TRAIN}"}})
    for name in ("DATA_TOKEN", "UNREAD", "SHLVL"):
        monkeypatch.setenv(name, "a secret of mine")

    def planned():
        return Plan(config_of(tmp_path, runs=[{"app": str(app), "num_rounds": 1}]), "run").grid[0]

    def is_cached_with(name):
        with monkeypatch.context() as patch:
            patch.setenv(name, "another")
            return planned().is_cached()

    planned().lay_out()
    assert Launcher().run(Path(planned().folder)) == 0
    names = ["DATA_TOKEN", "PROMPT_FILE", "IN_SHELL", "TIDES_RATE", "UNREAD", "SHLVL"]
    assert list(filter(is_cached_with, names)) == ["UNREAD", "SHLVL"]
    assert not any(b"secret of mine" in file.read_bytes() for file in Path(planned().folder).glob("*.*"))


def test_what_fltest_sets_for_a_cell_is_no_setting_of_the_users():
    assert [name for name in ENVIRONMENT if not NO_SETTING.fullmatch(name)] == []
