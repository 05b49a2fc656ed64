"""`python -m fltest.cell.warm LIFELINE MODULES…`: does once what every cell would do, and forks one for each request.

The standard library's fork server can serve only its own interpreter. Standard input is a socket, and each byte on it
comes with one end of a pipe, which gives a cell's folder and takes its exit status.
"""

import contextlib
import importlib
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from fltest._base.importing import importing
from fltest.attacks import ATTACKS
from fltest.cell.edits import files_of_part
from fltest.cell.environment import SHARED, installed_versions
from fltest.cell.run import FAILED, run_cell
from fltest.config.backends import backends
from fltest.config.job import Job
from fltest.defenses import DEFENSES
from fltest.records.cells import CellRecord
from fltest.records.findings import Audit, Finding
from fltest.strategies import STRATEGIES
from fltest.trace.format import Aggregation, CallEntry, End, Header


@importing()
def _warm_up(modules: list[str]) -> None:
    for module in ("numpy.random", *modules):
        with contextlib.suppress(Exception):  # the cell that needs it imports it again, and reports the error
            importlib.import_module(module)
    for record in (Job, CellRecord, Audit, Finding, Aggregation, CallEntry, End, Header):
        record.model_rebuild()
    for params in {**STRATEGIES, **ATTACKS, **DEFENSES}.values():
        params.model_rebuild()
    installed_versions()  # which also loads the backends' descriptors
    for part in (SHARED, *backends()):
        files_of_part(part)


def _answer(request: Connection, lifeline: Connection) -> None:
    status = FAILED
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        status = run_cell(Path(request.recv()), lifeline)
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            request.send(status)
        os._exit(status)


def _serve(lifeline: Connection) -> None:
    """Until the launcher has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(descriptors[0], False)
        with Connection(descriptors[0]) as request:
            if os.fork() == 0:
                _answer(request, lifeline)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _warm_up(sys.argv[2:])
    _serve(Connection(int(sys.argv[1]), writable=False))
    os._exit(0)  # taking torch apart would take a second
