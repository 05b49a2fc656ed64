"""A cell's private home and temporary folder, with the frameworks' outside contact switched off."""

import os
import re
import site
import sys
import tempfile
from pathlib import Path

from fltest.records.replays import FOCUS_VARIABLE

# Some are read at import, so they are set before a warm process starts too.
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes loopback the node's address
    "RAY_memory_monitor_refresh_ms": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}
INPUT_VARIABLE = "FLTEST_INPUT"  # the descriptor of an app's standard input, if it has one
_PLAIN_PATH = re.compile(r"[\w/.+-]+", re.ASCII)


def make_scratch() -> Path:
    """Ray's sockets need a short path, and NVFlare splits its commands at spaces."""
    root = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="flt", dir=root if len(root) < 24 and _PLAIN_PATH.fullmatch(root) else "/tmp"))


def enter_app_sandbox(scratch: Path) -> None:
    """An app keeps the user's home, where its datasets are cached, and chooses its own device."""
    os.environ.update(ENVIRONMENT, FLWR_HOME=str(scratch / ".flwr"), PYTHONDONTWRITEBYTECODE="1")
    if FOCUS_VARIABLE not in os.environ:
        os.environ["PYTHONBREAKPOINT"] = "0"  # nobody would see the prompt
    os.environ.pop("PYTHONSAFEPATH", None)  # a script that it starts imports its neighbours
    # The cell's own standard input is its lifeline, on which a prompt would wait for ever.
    os.dup2(int(os.environ.pop(INPUT_VARIABLE, "") or os.open(os.devnull, os.O_RDONLY)), 0)
    _use_scratch(scratch)


def enter_sandbox(scratch: Path, device: str) -> None:
    """Point this process's home, temporary and working folders into the scratch folder."""
    home = scratch / "home"
    home.mkdir()
    # Without this file Ray asks cloud metadata services, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.startswith("XDG_") or name == "RAY_ADDRESS"]:
        del os.environ[name]
    os.environ.update(
        ENVIRONMENT,
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
        FLWR_HOME=str(home / ".flwr"),
    )
    if device != "cuda":  # so that a cell is the same on every machine; `cuda_probe` shows it one
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _use_scratch(scratch)


def _use_scratch(scratch: Path) -> None:
    (scratch / "tmp").mkdir()
    os.environ["TMPDIR"], tempfile.tempdir = str(scratch / "tmp"), None
    os.chdir(scratch)
    if not _PLAIN_PATH.fullmatch(sys.executable) and Path(sys.executable).is_relative_to(sys.prefix):
        # The simulators paste the interpreter's path into a command unquoted.
        (scratch / "env").symlink_to(sys.prefix)
        sys.executable = str(scratch / "env" / Path(sys.executable).relative_to(sys.prefix))
