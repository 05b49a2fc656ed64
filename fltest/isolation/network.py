"""Cutting a process off from every service, so that made-up inputs reach no tracker, database or deployment."""

import errno
import os
import socket
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from fltest.isolation import seccomp
from fltest.isolation.monitor import Notice, Use

# Without these, the libraries would try again for minutes before they use what they have.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
_READ_AT_IMPORT = {"huggingface_hub.constants": "HF_HUB_OFFLINE", "datasets.config": "HF_HUB_OFFLINE"}
_CUT_OFF = "FLTEST_CUT_OFF"  # set in a process that has been


class Gate:
    """The supervisor's say on each connection. Code that is cut off may still reach a socket of its own.

    Python's `multiprocessing` needs that. The file `outward` lists the sockets that were connected to anything else.
    """

    def __init__(self, outward: Path) -> None:
        self._outward = outward
        self._binders: dict[str, int | None] = {}
        outward.touch()

    def observe(self, notice: Notice, replay: int | None, *, has_run_ended: bool) -> int:
        """Return an errno to refuse the call, or 0. `replay` tells the replays from each other and from the run."""
        if notice.use is Use.BIND:
            if notice.path:
                self._binders[notice.path] = replay
        elif notice.path not in self._binders or self._binders[notice.path] != replay:
            if replay or has_run_ended:
                return errno.ENETUNREACH
            if notice.path:
                with suppress(OSError), self._outward.open("a") as outward:
                    print(notice.socket, file=outward)
        return 0

    def outward(self) -> set[str]:
        """Return the local sockets that lead to a service, as /proc names them."""
        return set(self._outward.read_text().split())


def forbid_connections(*, also_local: bool = True) -> None:
    """Let no thread or descendant of this process connect to anything. CUDA needs to make a local socket."""
    rules = [seccomp.Rule("socket", seccomp.FAIL + errno.ENETUNREACH, unless_equal=(0, socket.AF_UNIX))]
    seccomp.restrict([*rules, seccomp.Rule("connect", seccomp.FAIL + errno.ENETUNREACH)] if also_local else rules)


def is_cut_off() -> bool:
    """Whether FLTest keeps this process from all services."""
    return _CUT_OFF in os.environ


def cut_off(gate: Gate | None, *, pipes_but: Collection[int] | None = None) -> None:
    """Forbid new connections, and close those that this process has, for good.

    A child could pass on what it is told, so it is ended unless a gate holds it back and it has no connection. A fork
    shares its parent's children, so it names the pipes that it needs in `pipes_but`, and loses all others.
    """
    forbid_connections(also_local=gate is None)
    outward = gate.outward() if gate else None
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if outward is None or _is_connected(child, outward):
                child.kill()
    if pipes_but is not None and (servers := sys.modules.get("multiprocessing.forkserver")):
        servers._forkserver._forkserver_pid = None  # it starts one of its own
    with socket.socket(socket.AF_UNIX) as unconnected:
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError):
                if descriptor > 2 and _leads_out(descriptor, pipes_but, outward):
                    os.dup2(unconnected.fileno(), descriptor, inheritable=False)
    os.environ.update(_OFFLINE | {_CUT_OFF: "1"})
    for module, name in _READ_AT_IMPORT.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, True)


def _is_connected(child: psutil.Process, outward: set[str]) -> bool:
    try:
        links = {str(link.readlink()) for link in Path(f"/proc/{child.pid}/fd").iterdir()}
        return bool(links & outward or child.net_connections("inet"))
    except (OSError, psutil.AccessDenied):
        return True


def _leads_out(descriptor: int, pipes_but: Collection[int] | None, outward: set[str] | None) -> bool:
    mode = os.fstat(descriptor).st_mode
    if pipes_but is not None:
        return (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and descriptor not in pipes_but
    if not stat.S_ISSOCK(mode):
        return False
    with socket.socket(fileno=os.dup(descriptor)) as one:
        if one.family != socket.AF_UNIX:
            return True
        if outward is None:
            return bool(one.getpeername())  # a pair of sockets has no name
        return f"socket:[{os.fstat(descriptor).st_ino}]" in outward
