"""An app's cell from its copy to its checks."""

import importlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fltest._base.errors import FLTestError
from fltest.apps.calls import Call, Clients
from fltest.apps.errors import allow_stack_dumps
from fltest.apps.privacy import Passage, check_privacy
from fltest.apps.probes import probe_clients
from fltest.apps.workspace import copy_app, note_outside_code, preload_torch, uses_torch
from fltest.config.apps import RUNNERS, describe_app
from fltest.config.job import Job
from fltest.federation.status import CellStatus


class Recorded(NamedTuple):
    """What a framework's runner returns: the first rounds' calls, and the clients to make them again."""

    clients: Clients
    training: Sequence[Call]
    evaluations: Sequence[Call]
    passages: Sequence[Passage]


def run_app(job: Job, scratch: Path) -> None:
    """Run the app, with its rounds audited as they end, and then check its clients."""
    assert job.spec.app is not None
    status = CellStatus(scratch)
    allow_stack_dumps(scratch)
    sys.dont_write_bytecode, sys.argv = True, sys.argv[:1]
    app = describe_app(job.spec.app, job.spec.base_dir)
    app = app._replace(entry=copy_app(app.folder, scratch) / app.entry.name)
    os.chdir(app.folder)
    if uses_torch(app.folder):
        preload_torch()
    recorded: Recorded = importlib.import_module(RUNNERS[app.framework]).run(job, app, scratch)
    note_outside_code(status, scratch)
    if not status.history():
        reasons = "".join(f"; {warning}" for warning in status.warnings())
        raise FLTestError(f"the app ended, and in no round did a client send a model{reasons}")
    if job.audit:
        start, audit = time.perf_counter(), status.audit()
        checks = list(probe_clients(recorded.clients, recorded.training, recorded.evaluations))
        audit.checks = [*checks, *audit.checks, *check_privacy(recorded.passages)]
        audit.seconds += time.perf_counter() - start
        status.save_audit(audit)
