"""Starting Snakemake on a plan."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fltest._base.errors import CANNOT_RUN, FLTestError
from fltest._base.files import check_writable
from fltest.pipeline.places import WORKFLOW
from fltest.pipeline.plan import RESULTS, Cell, Plan
from fltest.pipeline.request import REQUEST_VARIABLE, Request
from fltest.records.cells import FAILURE_FILE

PATIENCE_SECONDS = 60  # for Snakemake to cancel its jobs


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a command passes on to Snakemake."""

    cores: int | None = None
    fresh: bool = False
    profile: str | None = None


def _command(request: Request, options: Options) -> list[str]:
    command = [sys.executable, "-P", "-m", "fltest.pipeline.snakemake_main"]
    command += ["--snakefile", str(WORKFLOW / "Snakefile")]
    command += ["--workflow-profile", str(WORKFLOW / "profiles" / "default")]
    if options.profile:
        shipped = WORKFLOW / "profiles" / Path(options.profile).name
        command += [
            "--profile",
            str(shipped) if shipped.is_dir() and not Path(options.profile).exists() else options.profile,
        ]
    if options.cores or not options.profile:
        command += ["--cores", str(options.cores or "all")]
    if options.fresh:
        command += ["--forcerun", "train", "repeat"]
    return command if request.verbose else [*command, "--quiet", "rules", "host"]


def run_snakemake(request: Request, options: Options) -> int:
    """Snakemake's exit status: 1 also when a check or a cell failed, and 2 when a cell could not run.

    Snakemake stops when this process does.
    """
    log = Path(RESULTS, "logs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log")
    check_writable(log.parent)
    if not request.only_cells:
        check_writable(Path(request.plan.stem).parent)
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as private, log.open("ab") as chatter, os.fdopen(os.dup(2), "wb") as messages:
        file, verdict_file = Path(private, "request"), Path(private, "verdict")
        file.write_bytes(pickle.dumps(replace(request, messages_fd=messages.fileno(), verdict_file=verdict_file)))
        process = subprocess.Popen(
            _command(request, options),
            stdin=subprocess.PIPE,
            stderr=None if request.verbose else chatter,
            pass_fds=[messages.fileno()],
            env={**os.environ, REQUEST_VARIABLE: str(file)},
            start_new_session=True,  # so that it hears of Ctrl-C once, through its stdin
        )
        status = _wait(process)
        has_verdict = verdict_file.exists()
    if status != CANNOT_RUN and not has_verdict:
        last_words = "\n".join(log.read_text(errors="replace").strip().splitlines()[-8:])
        raise FLTestError(f"Snakemake stopped before it could report (its log is {log}):\n{last_words}")
    failures = (cell.stored(FAILURE_FILE) for cell in request.only_cells or request.plan.cells_for(*request.plan.kinds))
    return CANNOT_RUN if status == 1 and any(record and record.cannot_run for record in failures) else status


def _wait(process: "subprocess.Popen[bytes]") -> int:
    assert process.stdin is not None
    try:
        return process.wait()
    finally:
        process.stdin.close()
        try:
            process.wait(PATIENCE_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)


def train(plan: Plan, cells: list[Cell], options: Options, *, verbose: bool = False, quiet: bool = False) -> None:
    """Bring these cells up to date, from this plan or others, and write no report. Some may fail."""
    if run_snakemake(Request(plan, cells, quiet=quiet, verbose=verbose), options) == CANNOT_RUN:
        raise FLTestError("nothing was trained")
