"""An app's cell from its start to its checks."""

import importlib
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from fltest._base.errors import CannotRunError
from fltest._base.importing import importing
from fltest.apps.errors import allow_stack_dumps
from fltest.apps.preloading import preload_torch
from fltest.checks._replay import Clients, ReplayError
from fltest.config.apps import OLDEST_RELEASES, PLAIN, RUNNERS, App, framework_of_module
from fltest.config.job import Job
from fltest.config.spec import command_of
from fltest.federation.status import CellStatus
from fltest.isolation.protection import NO_PROTECTION, allows_made_up_inputs, end_real_run
from fltest.isolation.responses import note_responses
from fltest.judging.judge import judge_clients
from fltest.records.cells import TRACE_FOLDER
from fltest.trace.folder import FolderTrace


def run_app(job: Job, app: App, scratch: Path) -> None:
    """Run the app from the working folder, with its rounds audited as they end, and then check its clients."""
    status = CellStatus(scratch)
    allow_stack_dumps(scratch)
    note_responses(scratch)
    sys.dont_write_bytecode, sys.argv = True, sys.argv[:1]
    if app.uses_torch:
        preload_torch()
    if app.framework == PLAIN and (command := command_of(job.spec, app)).is_module:  # it may be installed here
        app = app._replace(framework=framework_of_module(command.target, app.folder, *map(Path, sys.path)))
    clients: Clients | None = _runner(app.framework).run(job, app, scratch)
    if clients is None:  # a script that could not be followed, whose audit says why
        return
    if not status.history():
        reasons = "".join(f"; {warning}" for warning in status.warnings())
        raise CannotRunError(f"the app ended, and no client had answered its server{reasons}")
    if job.audit:
        start, audit = time.perf_counter(), status.audit()
        if allows_made_up_inputs():
            end_real_run()
        probed = clients if allows_made_up_inputs() else ReplayError(NO_PROTECTION)
        trace, is_stated = FolderTrace(scratch / TRACE_FOLDER), job.spec.launch.epsilon is not None
        verdicts = judge_clients(trace, probed, audit, is_privacy_stated=is_stated, on_check=status.begin_check)
        for place, verdict in enumerate(verdicts):
            audit.checks.insert(place, verdict)
            if verdict.finding:  # so that it is shown at once, and outlasts a timeout
                status.save_audit(audit)
        audit.seconds += time.perf_counter() - start
        status.save_audit(audit)
        clients.keep_inputs(audit.first_findings)


def _runner(framework: str) -> Any:
    """No code of the app's has run yet, so whatever fails here is the environment's."""
    try:
        with importing():
            return importlib.import_module(RUNNERS[framework])
    except Exception as error:
        raise CannotRunError(
            f"FLTest cannot work with {framework} {metadata.version(framework)} in {sys.prefix} "
            f"({type(error).__name__}: {error}); it audits apps on {framework} {OLDEST_RELEASES[framework]} or later"
        ) from error
