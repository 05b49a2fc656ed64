"""One cell from start to record."""

import contextlib
import json
import os
import shutil
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from fltest._base import usercode
from fltest._base.errors import INTERRUPTED, CannotRunError, plain_message
from fltest._base.files import write_atomically
from fltest._base.importing import importing
from fltest.apps.debugging import attach_editor, focus
from fltest.apps.errors import ask_for_stacks, dumped_line, note_error
from fltest.cell.edits import edited_file
from fltest.cell.enclosure import Enclosure
from fltest.cell.environment import installed_versions, versions_used
from fltest.cell.log import log_to
from fltest.cell.progress import CellProgress
from fltest.cell.sandbox import enter_app_sandbox, enter_sandbox, make_scratch
from fltest.cell.supervisor import Interrupted, supervise
from fltest.checks.delivery import WRONG_DEVICE
from fltest.checks.participation import missing_round
from fltest.config.job import Job
from fltest.config.spec import effective_settings
from fltest.federation.checkpoint import Checkpoint
from fltest.federation.status import CellStatus
from fltest.records.cells import (
    CHECKPOINT_FILE,
    FAILURE_FILE,
    KEPT_FOLDER,
    LOG_FILE,
    METRICS_FILE,
    SPEC_FILE,
    TRACE_FOLDER,
    CellRecord,
    move_results,
)
from fltest.records.findings import Finding
from fltest.records.mishaps import FILES_EDITED, mishap_in
from fltest.records.replays import INPUTS_FOLDER, SECRETS_FILE, inputs_folder, keep_inputs
from fltest.records.stored import with_checksum
from fltest.trace.folder import FolderTrace, round_folder

FAILED = 1
OS_ERROR_BASE = 200  # plus errno: on a full disk, the exit status is the only way left to say why


def run_cell(folder: Path, lifeline: Any = None) -> int:
    """Write metrics.json, or failure.json, in the folder that holds spec.json. Returns the exit status."""
    if lifeline is not None:
        with contextlib.suppress(PermissionError):
            os.setsid()  # so that a kill of the launcher's group leaves this process to clean up
    try:
        folder = folder.absolute()
        log_to(folder / LOG_FILE)
        with contextlib.ExitStack() as scratches:
            record, scratch = _run(folder, scratches, lifeline)
            _store(record, scratch, folder)
        return 0 if record.status == "success" else FAILED
    except Interrupted:
        return INTERRUPTED
    except OSError as error:
        with contextlib.suppress(OSError):
            print(plain_message(error), file=sys.stderr)
        return OS_ERROR_BASE + error.errno if error.errno and error.errno < 55 else FAILED


def _run(folder: Path, scratches: contextlib.ExitStack, lifeline: Any) -> tuple[CellRecord, Path]:
    """Return the record, and the scratch folder that holds what is to be kept."""
    job = Job.with_secrets(folder)
    start, scratch = time.perf_counter(), make_scratch()
    scratches.callback(shutil.rmtree, scratch, ignore_errors=True)
    (scratch / SPEC_FILE).write_text(job.model_dump_json(), "utf-8")
    (scratch / KEPT_FOLDER).mkdir()
    status = CellStatus(scratch)
    with Enclosure(job, folder, scratch) as enclosure:
        error = _supervise(job, folder, scratch, status, enclosure, lifeline)
    record = enclosure.completed(_record(job, scratch, status, error, time.perf_counter() - start))
    if job.keep_trace and (trace := scratch / KEPT_FOLDER / TRACE_FOLDER).exists():
        FolderTrace(trace).finish(record.error if error else None)  # the record's has no secret in it
    if job.spec.app and not job.is_replay:
        _keep_inputs(job, record, scratch / INPUTS_FOLDER)
    return record, scratch


def _keep_inputs(job: Job, record: CellRecord, inputs: Path) -> None:
    """Without them a replay runs the app from its start, so a home that cannot be written is no error."""
    with contextlib.suppress(OSError):
        # Whether a mechanism's ε is as stated is decided later, by the report.
        may_fail = record.error or (record.audit and (record.audit.findings_with_checks or record.audit.mechanisms))
        if job.secrets_file and may_fail:
            write_atomically(inputs / SECRETS_FILE, json.dumps(job.spec.secrets))
        keep_inputs(inputs, inputs_folder(record.run_id, job.spec.base_dir))


def _supervise(
    job: Job, folder: Path, scratch: Path, status: CellStatus, enclosure: Enclosure, lifeline: Any
) -> str | None:
    spec = job.spec
    progress = CellProgress(folder, status, None if spec.app and "num_rounds" not in spec.stated else spec.num_rounds)
    if not spec.app:
        return supervise(
            partial(_work, job, folder, scratch, status, enclosure), status, spec.timeout, lifeline, progress
        )
    work = partial(work_on_app, job, scratch, status, enclosure)
    error = supervise(work, status, spec.timeout, lifeline, progress, ask_for_stacks)
    return f"{line}: {error}" if error and (line := dumped_line(scratch)) else error


def _record(job: Job, scratch: Path, status: CellStatus, error: str | None, seconds: float) -> CellRecord:
    spec = job.spec
    if edited := edited_file(job):
        error = f"{edited} was edited while the grid was running; run it again"
    stopped = error if error and job.audit and status.is_stop(error) else None
    error = None if stopped else error
    went_on = round_folder(scratch / TRACE_FOLDER, spec.num_rounds + 1).exists()
    if job.keep_trace and (scratch / TRACE_FOLDER).exists():
        shutil.move(scratch / TRACE_FOLDER, scratch / KEPT_FOLDER / TRACE_FOLDER)
    if error and shutil.disk_usage(scratch).free < 2**20:  # then the cause could not be written either
        error = f"No space left on device in {scratch.parent}; free some, or set TMPDIR ({error})"
    history, audit = status.history(), status.audit() if job.audit else None
    if audit:
        audit.warnings += status.warnings()
        for message in status.device_uses():
            audit.add(
                Finding(round=len(history) + 1, stage="delivery", cause=WRONG_DEVICE, message=message, reproduced=True)
            )
    params, rounds = effective_settings(spec), spec.num_rounds
    if spec.app:
        params, rounds = params | status.params() | ({"num_rounds": len(history)} if history else {}), len(history)
        if audit and not error and "num_rounds" in spec.stated and rounds != spec.num_rounds:
            audit.warnings.append(f"{spec.num_rounds} rounds were asked for, and the app ran {rounds}")
    elif spec.hunt or stopped:
        pass  # its rounds are those of many federations, or it has rightly ended early
    elif error is None and len(history) < spec.num_rounds:
        finding = missing_round(len(history) + 1, spec.num_rounds)
        error = f"round {finding.round}: {finding.message}"
        if audit:
            audit.add(finding)
    elif error is None and (len(history) > spec.num_rounds or went_on):
        error = f"training went on after the last of {spec.num_rounds} rounds"
    return CellRecord(
        run_id=spec.run_id,
        framework=spec.framework,
        status="failed" if error else "success",
        error=error,
        stopped=stopped,
        cannot_run=bool(error) and status.cannot_run(),
        mishap=FILES_EDITED if edited else mishap_in(error) or status.mishap(),
        duration_seconds=round(seconds, 3),
        params=params,
        versions=versions_used(spec, installed_versions()),
        hash_seed=os.environ.get("PYTHONHASHSEED"),
        final=history.get(rounds, {}),
        history=history,
        audit=audit,
    )


def _work(job: Job, folder: Path, scratch: Path, status: CellStatus, enclosure: Enclosure) -> None:
    try:
        enter_sandbox(scratch, job.spec.device)
        enclosure.enter()
        if job.spec.hunt:
            from fltest.hunting.run import run_hunt

            return run_hunt(job, scratch)
        with importing():  # torch, unless the process is warm
            from fltest.federation.facade import run_backend
            from fltest.federation.on_disk import CellContext

        checkpoint = Checkpoint(folder / CHECKPOINT_FILE, scratch, job.spec, partial(edited_file, job))
        context = CellContext(scratch, None if job.keep_trace else checkpoint)  # which holds no past round's arrays
        with context.recording_errors():
            context.start_trace()  # bad data or a bad model fails here, before a simulator starts
        run_backend(context)
    except BaseException as error:
        if status.error() is None:
            traceback.print_exc()
            files = [Path(file) for file in job.user_files]
            status.add_error(usercode.describe(error, files), cannot_run=isinstance(error, CannotRunError))


def work_on_app(job: Job, scratch: Path, status: CellStatus, enclosure: Enclosure) -> None:
    """Run an app in this process, which is the cell's worker."""
    try:
        enter_app_sandbox(scratch)
        enclosure.enter()
        attach_editor()
        from fltest.apps.run import run_app

        assert enclosure.app
        run_app(job, enclosure.app, scratch)
    except BaseException as error:
        if not focus():  # which shows the error itself
            traceback.print_exc()
        note_error(status, error)


def _store(record: CellRecord, scratch: Path, folder: Path) -> None:
    """The record goes last: once it is there, the cell is whole."""
    move_results(scratch / KEPT_FOLDER, folder)
    name = METRICS_FILE if record.status == "success" else FAILURE_FILE
    write_atomically(folder / name, with_checksum(record))
    if record.status == "success":
        (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
