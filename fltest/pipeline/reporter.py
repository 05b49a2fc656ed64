"""The work of the rules `check`, `pages` and `all`."""

import atexit
from pathlib import Path

from snakemake.exceptions import WorkflowError

from fltest._base.files import check_writable, write_atomically
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.messages import Messages
from fltest.pipeline.plan import Cell
from fltest.pipeline.progress import ProgressWatcher
from fltest.pipeline.request import Request
from fltest.records.reports import KINDS, PAGES
from fltest.reporting.terminal import counts, make_console, print_overview
from fltest.testing.verdict import passes


class Reporter:
    """Shows the progress, writes the reports, and gives the verdict."""

    def __init__(self, request: Request, assessor: Assessor, messages: Messages) -> None:
        self._request, self._plan, self._assessor, self._messages = request, request.plan, assessor, messages
        self._kinds: list[str] = []
        self._progress: ProgressWatcher | None = None
        self._concluded = False

    def withdraw_outdated(self, kinds: set[str], pending: list[Cell]) -> None:
        """Before anything trains, so that no old PASS outlives a run that fails or is killed."""
        self._kinds = sorted(kinds, key=KINDS.index)
        if not kinds:
            return
        check_writable(Path(self._plan.stem).parent)
        for notice in self._plan.reports.notices():
            self._messages.say(notice)
        folders = {cell.folder for cell in pending}
        for kind in KINDS:
            if Path(self._plan.report_path(kind)).exists():
                retrained = any(cell.folder in folders for cell in self._plan.cells_for(kind))
                if retrained or not self._assessor.current_report(kind):
                    self._assessor.withdraw(kind)
            elif kind in kinds:
                self._assessor.withdraw(kind)  # its pages may be left

    def watch(self, pending: list[Cell], cached: int) -> None:
        """Show the progress until the verdict."""
        if not self._request.quiet:
            self._progress = ProgressWatcher(pending, cached, live=self._request.has_terminal_alone)

    def write_report(self, kind: str, log: str) -> None:
        """Write one check's JSON report."""
        with self._messages.ending_on_user_errors():
            report = self._assessor.write_report(kind)
            write_atomically(Path(log), f"{self._plan.report_path(kind)}: {counts(report.summary)}\n")

    def write_pages(self, log: str) -> None:
        """Write the HTML page, the CSV and the JUnit XML."""
        with self._messages.ending_on_user_errors():
            self._assessor.write_pages()
            write_atomically(Path(log), "".join(f"wrote {self._plan.reports.page(suffix)}\n" for suffix in PAGES))

    def conclude(self, log: str) -> None:
        """Print the verdict, and fail the job unless it is PASS."""
        passed = self._finish()
        write_atomically(Path(log), f"{self._plan.stem}: {'passed' if passed else 'did not pass'}\n")
        if not passed:
            raise WorkflowError("a check did not pass")

    def report_after_error(self, *, interrupted: bool) -> None:
        """A failed job keeps the report rules from running, so the reports are written here."""
        if interrupted:
            self._stop_progress()
            self._messages.say("interrupted; finished cells are kept, and the same command resumes")
        elif not self._concluded:
            self._finish()

    def _finish(self) -> bool:
        self._concluded = True
        self._stop_progress()
        with self._messages.ending_on_user_errors():
            passed = self._report() if self._kinds else True
        if self._request.verdict_file:
            self._request.verdict_file.touch()
        return passed

    def _report(self) -> bool:
        for kind in self._kinds:
            if not self._assessor.current_report(kind):
                self._assessor.write_report(kind)
        if not all(self._plan.reports.page(suffix).exists() for suffix in PAGES):
            self._assessor.write_pages()
        overview = self._assessor.overview(*self._kinds)
        if not self._request.quiet:
            console = make_console()
            # At exit, to come after Snakemake's own last words.
            atexit.register(print_overview, console, overview, self._plan.reports.page(".html"))
        return passes(overview.outcomes, strict=self._request.strict)

    def _stop_progress(self) -> None:
        if self._progress:
            self._progress.stop()
