"""FLTest installed into a new environment whose path has a space. Its dependencies are borrowed from this one."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest
from helpers import NUMPY_APP, ROOT, edited_copy

from fltest import read_report


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_diff_and_an_apps_audit_through_pytest(tmp_path, source):
    folder = tmp_path / "my folder"
    venv.create(folder / "env", with_pip=True)
    site = next(folder.glob("env/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
        )
        package = next(tmp_path.glob("*.whl"))
    bin = folder / "env" / "bin"
    subprocess.run([bin / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", package], check=True)
    assert (site / "fltest" / "_workflow" / "Snakefile").exists()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    for words in (["init"], ["diff", "fltest.yaml"]):
        subprocess.run(
            [ROOT / "scripts" / "offline.sh", bin / "fltest", *words], cwd=folder, env=environment, check=True
        )
    assert read_report(folder / "reports" / "fltest_run_determinism.json").summary["PASS"] == 12
    app = edited_copy(NUMPY_APP, folder / "app", {})
    for words in (["fltest", "init"], ["pytest"]):
        command = [ROOT / "scripts" / "offline.sh", bin / "python", "-m", *words]
        subprocess.run(command, cwd=app, env=environment, check=True)
    assert read_report(app / "reports" / "app_audit.json").summary["PASS"] > 10
