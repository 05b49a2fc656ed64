"""One run of the Snakefile, from its start to its verdict. Rules hand it their work."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from snakemake.exceptions import WorkflowError

from fltest._base.errors import CANNOT_RUN, FLTestError, plain_message
from fltest._base.files import check_writable
from fltest.config.schema import notices
from fltest.pipeline import scheduler
from fltest.pipeline.inputs import RuleInputs
from fltest.pipeline.judge import Judge
from fltest.pipeline.launcher import Launcher, describe_status
from fltest.pipeline.plan import KINDS, PAGES, RESULTS, Cell
from fltest.pipeline.progress import ProgressWatcher
from fltest.pipeline.request import Request, read_request
from fltest.records.cells import LOG_FILE
from fltest.reporting.terminal import make_console, print_overview, say

LOCK_PATIENCE_SECONDS = 5  # long enough for an interrupted run to wind down


class Session:
    """In a cluster job it has no plan, and only trains the cell whose folder it is given."""

    def __init__(self, workflow: Any) -> None:
        self.inputs = RuleInputs(workflow)
        self._workflow = workflow
        self._launcher = Launcher()
        self._errors: dict[str, str] = {}
        self._progress: ProgressWatcher | None = None
        self._interrupted = self._concluded = self._verbose = False
        self._messages = sys.stderr
        self._kinds: list[str] = []
        if workflow.is_main_process:
            # The plan and the DAG are many objects and little garbage, and at exit none is worth a search.
            gc.set_threshold(100_000)
            atexit.register(gc.freeze)
            scheduler.hush(workflow)
            with self._ending_on_user_errors():
                self._adopt(read_request(*scheduler.config_arguments(workflow)))

    def _adopt(self, request: Request) -> None:
        self._request, self._plan, self._verbose = request, request.plan, request.verbose
        self._judge = Judge(request.plan, self._errors)
        self.inputs.adopt(request, self._judge)
        if request.messages_fd is None:
            for notice in notices(request.plan.config):
                print(notice, file=sys.stderr)
        else:
            self._messages = os.fdopen(request.messages_fd, "w", buffering=1, errors="replace")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()

    @contextmanager
    def _ending_on_user_errors(self) -> Iterator[None]:
        """Snakemake would wrap the error in a traceback, and exit 1."""
        try:
            yield
        except (FLTestError, OSError) as error:
            print(plain_message(error), file=self._messages, flush=True)
            os._exit(CANNOT_RUN)

    def start(self) -> None:
        jobs = scheduler.training_jobs(self._workflow)
        pending = [self.inputs.cell(name, repeat=repeat) for name, repeat, has_to_run in jobs if has_to_run]
        self._kinds = sorted(scheduler.report_kinds(self._workflow), key=KINDS.index)
        with self._ending_on_user_errors():
            scheduler.adjust(self._workflow)
            self._lock_folder()
            if not self._workflow.non_local_exec:
                self._launcher.warm_up([cell.spec for cell in pending if not cell.repeat and not cell.spec.python])
            if self._kinds:
                check_writable(Path(self._plan.stem).parent)
                self._withdraw_outdated_reports(pending)
            for cell in pending:
                cell.lay_out()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)
        if not self._request.quiet:
            self._progress = ProgressWatcher(pending, len(jobs) - len(pending))

    def _lock_folder(self) -> None:
        check_writable(Path(RESULTS))
        self._lock = filelock.FileLock(Path(RESULTS, ".lock"))
        try:
            self._lock.acquire(LOCK_PATIENCE_SECONDS)
        except filelock.Timeout:
            raise FLTestError(
                f"another FLTest run is running in {Path.cwd()}; wait for it, or use another folder"
            ) from None

    def _withdraw_outdated_reports(self, pending: list[Cell]) -> None:
        """Before anything trains, so that no old PASS outlives a run that fails or is killed."""
        folders = {cell.folder for cell in pending}
        for kind in KINDS:
            if Path(self._plan.report_path(kind)).exists():
                retrained = any(cell.folder in folders for cell in self._plan.cells_for(kind))
                if retrained or not self._judge.current_report(kind):
                    self._judge.withdraw(kind)
            elif kind in self._kinds:
                self._judge.withdraw(kind)  # its pages may be left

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
            status, reason = 1, plain_message(error)
        if self._verbose and (folder / LOG_FILE).exists():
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

    def report_after_error(self) -> None:
        """A failed job keeps the report rules from running, so the reports are written here."""
        if self._interrupted:
            self._stop_progress()
            print("interrupted; finished cells are kept, and the same command resumes", file=self._messages)
        elif not self._concluded:
            self._finish()

    def _finish(self) -> bool:
        self._concluded = True
        self._stop_progress()
        passed = self._report() if self._kinds else True
        if self._request.verdict_file:
            self._request.verdict_file.touch()
        return passed

    def _report(self) -> bool:
        for kind in self._kinds:
            if not self._judge.current_report(kind):
                self.write_report(kind)
        if not all(Path(self._plan.stem + suffix).exists() for suffix in PAGES):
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


def _interrupt_when_stdin_closes() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
