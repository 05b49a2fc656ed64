"""The Snakefile's one object. Rules ask it for their inputs, and hand it their work."""

import atexit
import os
import re
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import filelock
import psutil
from snakemake.exceptions import WorkflowError

from fltest._base.errors import FLTestError, describe_os_error
from fltest._base.files import write_atomically
from fltest._base.seeds import stable_hash
from fltest.core.datasets import ARRAYS
from fltest.core.records import FAILURE_FILE, LOG_FILE, SPEC_FILE, Job
from fltest.core.schema import notices
from fltest.pipeline.fingerprint import data_source
from fltest.pipeline.judge import Judge
from fltest.pipeline.launcher import Launcher, describe_status
from fltest.pipeline.plan import KINDS, PAGES, RESULTS, Cell
from fltest.pipeline.progress import ProgressWatcher
from fltest.pipeline.request import Request, read_request
from fltest.pipeline.resources import resources_for
from fltest.reporting.terminal import make_console, print_overview, say

CANNOT_RUN = 2
OUTDATED_MARKER = ".snakemake/fltest/outdated"
LOCK_PATIENCE_SECONDS = 5  # long enough for an interrupted run to wind down


class Session:
    """In a cluster job it has no plan, and only trains the cell whose folder it is given."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._launcher = Launcher()
        self._errors: dict[str, str] = {}
        self._progress: ProgressWatcher | None = None
        self._interrupted = self._concluded = False
        self._messages = sys.stderr
        self._kinds: list[str] = []
        self._cells: dict[str, Cell] = {}
        if workflow.is_main_process:
            with self._ending_on_user_errors():
                settings = workflow.config_settings
                self._adopt(read_request(list(settings.configfiles), dict(settings.config)))

    def _adopt(self, request: Request) -> None:
        self._request, self._plan = request, request.plan
        self._judge = Judge(request.plan, self._errors)
        self._cells = {cell.name: cell for cell in request.only_cells or request.plan.cells_for("run", "metamorphic")}
        if request.messages_fd is None:
            for notice in notices(request.plan.config):
                print(notice, file=sys.stderr)
        else:
            self._messages = os.fdopen(request.messages_fd, "w", buffering=1, errors="replace")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()

    @contextmanager
    def _ending_on_user_errors(self) -> Iterator[None]:
        try:
            yield
        except FLTestError as error:
            self._end(str(error))
        except OSError as error:
            self._end(describe_os_error(error))

    def _end(self, message: str) -> NoReturn:
        """Snakemake would wrap an exception in a traceback, and exit 1."""
        print(message, file=self._messages, flush=True)
        os._exit(CANNOT_RUN)

    # Inputs, parameters and resources of the rules.

    @cached_property
    def _outdated(self) -> list[str]:
        """A newer input, for what must be made again though its file is there: a damaged record, an old report."""
        write_atomically(Path(OUTDATED_MARKER), uuid.uuid4().hex)
        return [OUTDATED_MARKER]

    @cached_property
    def _stem(self) -> str:
        """Snakemake reads braces in a path as a wildcard, so for such reports it tracks empty stand-ins."""
        stem = self._plan.stem
        return f".snakemake/fltest/{stable_hash(stem)}" if re.search(r"[{}\n]", stem) else stem

    def targets(self, wildcards: Any) -> list[str]:
        if self._request.only_cells:
            return [cell.metrics for cell in self._request.only_cells]
        return [*self.reports(wildcards), *(self._stem + suffix for suffix in PAGES)]

    def reports(self, wildcards: Any) -> list[str]:
        return [f"{self._stem}_{kind}.json" for kind in self._plan.kinds]

    def metamorphic_report(self, wildcards: Any) -> str:
        if not self._plan.sweeps:
            self._end("testing.metamorphic: there is no relation to check; add one")
        return f"{self._stem}_metamorphic.json"

    def report_inputs(self, wildcards: Any) -> list[str]:
        if wildcards.stem != self._stem:
            self._end(f"this config's reports are named {self._plan.stem}_….json, not {wildcards.stem}_….json")
        outdated = [] if self._judge.current_report(wildcards.kind) else self._outdated
        return [*(cell.metrics for cell in self._plan.cells_for(wildcards.kind)), *outdated]

    def data_source(self, wildcards: Any) -> tuple[str, str]:
        spec = next(cell.spec for cell in self._cells.values() if cell.data_key == wildcards.dataset)
        return spec.dataset, str(data_source(spec))

    def data_of(self, wildcards: Any) -> list[str]:
        cell = self._cells.get(wildcards.cell)
        return [f"{cell.data_folder}/{ARRAYS[-1]}.npy"] if cell else []

    def damaged(self, *, repeat: bool) -> Callable[[Any], list[str]]:
        def marker(wildcards: Any) -> list[str]:
            cell = self._cells.get(wildcards.cell)
            cell = cell.repeated() if cell and repeat else cell
            return self._outdated if cell and Path(cell.metrics).exists() and not cell.stored() else []

        return marker

    def resource(self, name: str) -> Callable[[Any], int]:
        def amount(wildcards: Any) -> int:
            if cell := self._cells.get(wildcards.cell):
                return resources_for(cell.spec, on_cluster=self._on_cluster)[name]
            file = next(Path(RESULTS).glob(f"*/{wildcards.cell}/{SPEC_FILE}"))
            return resources_for(Job.model_validate_json(file.read_bytes()).spec, on_cluster=True)[name]

        return amount

    @cached_property
    def _on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec)

    # Handlers and jobs.

    def start(self) -> None:
        jobs = list(self._workflow.dag.jobs)
        training = [job for job in jobs if job.rule.name in ("train", "repeat")]
        pending = [
            self._cells[job.wildcards.cell].repeated() if job.rule.name == "repeat" else self._cells[job.wildcards.cell]
            for job in training
            if self._workflow.dag.needrun(job)
        ]
        self._kinds = [kind for kind in KINDS if any(j.rule.name == "check" and j.wildcards.kind == kind for j in jobs)]
        with self._ending_on_user_errors():
            self._lock_folder()
            if self._on_cluster:
                # Each job would read the config again, and fail on an edit in progress.
                self._workflow.config_settings.configfiles = []
            else:
                self._share_this_machine(pending)
            self._withdraw_outdated_reports(pending)
            for cell in pending:
                _lay_out(cell)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)
        if not self._request.quiet:
            self._progress = ProgressWatcher(pending, len(training) - len(pending))

    def _lock_folder(self) -> None:
        Path(RESULTS).mkdir(exist_ok=True)
        self._lock = filelock.FileLock(Path(RESULTS, ".lock"))
        try:
            self._lock.acquire(LOCK_PATIENCE_SECONDS)
        except filelock.Timeout:
            raise FLTestError(
                f"another FLTest run is running in {Path.cwd()}; wait for it, or use another folder"
            ) from None

    def _share_this_machine(self, pending: list[Cell]) -> None:
        # Ray's start times out on a crowded machine, whatever --cores says.
        limits = {"simulators": usable_cores(), "mem_mb": int(0.8 * psutil.virtual_memory().total / 2**20)}
        scheduler = self._workflow.scheduler
        for name, limit in limits.items():
            if name not in scheduler.global_resources:
                scheduler.global_resources[name] = limit
                self._workflow.register_resource(name, limit)
        # The limiter protects cluster schedulers. Here it only adds a timer, and a wake-up, for every job.
        scheduler.job_rate_limiter = None
        if warm := [cell.spec for cell in pending if not cell.repeat and not cell.spec.python]:
            self._launcher.warm_up(warm)

    def _withdraw_outdated_reports(self, pending: list[Cell]) -> None:
        """Before anything trains, so that no old PASS outlives a run that fails or is killed."""
        folders = {cell.folder for cell in pending}
        for kind in () if self._request.only_cells else KINDS:
            if Path(self._plan.report_path(kind)).exists() and (
                not self._judge.current_report(kind)
                or any(cell.folder in folders for cell in self._plan.cells_for(kind))
            ):
                self._judge.withdraw(kind)

    def _interrupt(self, number: int, frame: Any) -> None:
        """Snakemake waits for running local jobs, and on SIGTERM for cluster jobs; this stops both."""
        if not self._interrupted:
            self._interrupted = True
            self._launcher.stop_all()
            raise KeyboardInterrupt

    def train(self, metrics: str) -> None:
        folder = Path(metrics).parent
        try:
            status = self._launcher.run(folder)
            reason = describe_status(status, folder)
        except OSError as error:
            status, reason = 1, describe_os_error(error)
        if self._cells and self._request.verbose and (folder / LOG_FILE).exists():
            print(f"{folder / LOG_FILE}:\n{(folder / LOG_FILE).read_text(errors='replace')}", file=sys.stderr)
        if status:
            self._errors[str(folder)] = reason
            raise WorkflowError(f"the cell failed; see {folder / LOG_FILE}")

    def write_report(self, kind: str) -> None:
        with self._ending_on_user_errors():
            self._judge.write_report(kind)

    def write_pages(self) -> None:
        with self._ending_on_user_errors():
            self._judge.write_pages()

    def conclude(self) -> None:
        if not self._finish():
            raise WorkflowError("a check failed")

    def salvage(self) -> None:
        """A failed job keeps the report rules from running, so the reports are written here."""
        if self._interrupted:
            self._stop_progress()
            print("interrupted; finished cells are kept, and the same command resumes", file=self._messages)
        elif not self._concluded:
            self._finish()

    def _finish(self) -> bool:
        self._concluded = True
        self._stop_progress()
        if not self._kinds:
            return True
        for kind in self._kinds:
            if not self._judge.current_report(kind):
                self.write_report(kind)
        if not Path(self._plan.stem + PAGES[-1]).exists():
            self.write_pages()
        overview = self._judge.overview(*self._kinds)
        if not self._request.quiet:
            console = make_console()
            # At exit, to come after Snakemake's own last words. Handlers run last in, first out.
            atexit.register(say, console, f"report: {self._plan.stem}.html")
            atexit.register(print_overview, console, overview)
        return overview.passed

    def _stop_progress(self) -> None:
        if self._progress:
            self._progress.stop()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _lay_out(cell: Cell) -> None:
    """An earlier result goes first, so that it can never stand in for this attempt."""
    job = Job(spec=cell.spec, data_dir=str(Path(cell.data_folder).absolute()), audit=cell.audit, repeat=cell.repeat)
    Path(cell.metrics).unlink(missing_ok=True)
    Path(cell.folder, FAILURE_FILE).unlink(missing_ok=True)
    write_atomically(Path(cell.folder, SPEC_FILE), job.model_dump_json(indent=1))


def _interrupt_when_stdin_closes() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
