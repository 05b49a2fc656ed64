"""Cutting a process off from every service, so that made-up inputs reach no tracker, database or deployment."""

import errno
import os
import socket
import stat
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil

from fltest.isolation import seccomp

# Without these, the libraries would try again for minutes before they use what they have.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
_READ_AT_IMPORT = {"huggingface_hub.constants": "HF_HUB_OFFLINE", "datasets.config": "HF_HUB_OFFLINE"}


def forbid_connections() -> None:
    """Let no thread or descendant of this process connect to anything. CUDA needs to make a local socket."""
    seccomp.restrict(
        [
            seccomp.Rule("socket", seccomp.FAIL + errno.ENETUNREACH, unless_equal=(0, socket.AF_UNIX)),
            seccomp.Rule("connect", seccomp.FAIL + errno.ENETUNREACH),
        ]
    )


def cut_off(*, pipes_but: Collection[int] | None = None) -> None:
    """Forbid new connections, and close those that this process has, for good.

    A helper process could pass on what it is told, so this process's children are ended. A fork shares its parent's
    helpers, so it names the pipes that it needs in `pipes_but`, and loses all others.
    """
    forbid_connections()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    with socket.socket(socket.AF_UNIX) as unconnected:
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError):
                if descriptor > 2 and _leads_out(descriptor, pipes_but):
                    os.dup2(unconnected.fileno(), descriptor, inheritable=False)
    os.environ.update(_OFFLINE)
    for module, name in _READ_AT_IMPORT.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, True)


def _leads_out(descriptor: int, pipes_but: Collection[int] | None) -> bool:
    mode = os.fstat(descriptor).st_mode
    if pipes_but is not None:
        return (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and descriptor not in pipes_but
    if not stat.S_ISSOCK(mode):
        return False
    with socket.socket(fileno=os.dup(descriptor)) as one:
        return one.family != socket.AF_UNIX or bool(one.getpeername())  # a pair of sockets has no name
