"""An app's cell for `fltest replay`: on the terminal, without a time limit or a check, and up to its failure."""

import os
import posix
import shutil
import signal
from functools import partial
from pathlib import Path

from fltest._base.errors import INTERRUPTED
from fltest.apps.debugging import ENDED, QUIT, attach_editor
from fltest.cell.enclosure import Enclosure
from fltest.cell.run import FAILED, work_on_app
from fltest.cell.sandbox import make_scratch
from fltest.cell.supervisor import in_foreground
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.records.cells import KEPT_FOLDER, SPEC_FILE
from fltest.records.replays import FOCUS_VARIABLE, Focus


def replay_cell(folder: Path) -> int:
    """Run the job whose spec.json is in the folder, and return the exit status."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the worker
    # An editor's debugger has threads, with which no user namespace can be entered. So it is left behind until then.
    os.fork = posix.fork
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    job, scratch = Job.with_secrets(folder), make_scratch()
    try:
        focus = Focus.model_validate_json(os.environ[FOCUS_VARIABLE])
        os.environ[FOCUS_VARIABLE] = focus.model_copy(update={"scratch": scratch}).model_dump_json()
        (scratch / SPEC_FILE).write_text(job.model_dump_json(), "utf-8")
        (scratch / KEPT_FOLDER).mkdir()
        status = CellStatus(scratch)
        with Enclosure(job, folder, scratch, masks_output=False) as enclosure:
            attach_editor()  # it follows a process only if it knows the parent
            os.fork = posix.fork
            work = partial(work_on_app, job, scratch, status, enclosure)
            has_failed = in_foreground(work, status, lambda: (scratch / ENDED).exists() or (scratch / QUIT).exists())
        return INTERRUPTED if (scratch / QUIT).exists() else FAILED if has_failed else 0
    except KeyboardInterrupt:  # the command was ended
        return INTERRUPTED
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
