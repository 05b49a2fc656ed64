"""`install`: an environment for a framework whose requirements conflict with ours, or for another release."""

import shutil
import site
import subprocess
import venv
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from fltest._base.errors import FLTestError, plain_message
from fltest._base.files import check_writable
from fltest.cell.environment import installed_versions
from fltest.config.environments import HOME_VARIABLE, MARK_FILE, folder_of, is_made, is_release, requirement_of

# Ray imports these if it finds them, and their latest releases do not load on the NumPy 1 of an old framework.
_OLDER_FOR_NUMPY_1 = {"pandas": "pandas<3", "pyarrow": "pyarrow<21"}


def install(arguments: Namespace) -> int:
    """Make each environment that is not there yet."""
    for name, requirement in [(name, requirement_of(name)) for name in arguments.framework]:
        folder = folder_of(name)
        if arguments.fresh or not is_made(name):
            print(f"installing {requirement} in {folder}", flush=True)
            _make(folder, requirement)
        use = f"`python: {name}` in a run" if is_release(name) else f"`runs: [{name}]`"
        print(f"{requirement} is installed; use it with {use}")
    return 0


def _make(folder: Path, requirement: str) -> None:
    """It sees this environment's packages behind its own, so pip adds only what is missing or conflicts."""
    try:
        check_writable(folder.parent)
    except OSError as error:
        raise FLTestError(
            f"{plain_message(error)}; set {HOME_VARIABLE} to a folder for FLTest's environments"
        ) from None
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    shared = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    lines = [f"import site; site.addsitedir({place!a})\n" for place in shared]
    (next(folder.glob("lib/*/site-packages")) / "fltest.pth").write_text("".join(lines))
    _add(folder, [requirement])
    if any(folder.glob("lib/*/site-packages/numpy-1.*")):
        _add(folder, ["numpy<2", *(older for name, older in _OLDER_FOR_NUMPY_1.items() if find_spec(name))])
    (folder / MARK_FILE).write_text(requirement)


def _add(folder: Path, requirements: list[str]) -> None:
    kept = [f"{name}=={version}" for name, version in installed_versions().items() if name.startswith("torch")]
    flags = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    if subprocess.call([folder / "bin" / "python", "-m", "pip", "install", *flags, *requirements, *kept]):
        shutil.rmtree(folder)
        wanted = " ".join(requirements)
        raise FLTestError(f"pip could not install {wanted} beside {' and '.join(kept)}; its reason is above")
