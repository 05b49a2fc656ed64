"""One invocation of the Snakefile: reading the request, and getting ready for its jobs."""

import atexit
import gc
import os
import signal
import threading
from pathlib import Path
from typing import Any

from fltest._base.files import write_atomically
from fltest.pipeline import scheduler
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.lock import lock_folder
from fltest.pipeline.messages import Messages
from fltest.pipeline.reporter import Reporter
from fltest.pipeline.request import read_request
from fltest.pipeline.targets import JobTargets, Targets
from fltest.pipeline.trainer import Trainer


class Session:
    """Makes the `targets`, `trainer` and `reporter` that the rules use. A cluster job only trains."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.targets: Targets | JobTargets = JobTargets()
        self.reporter: Reporter | None = None
        if not workflow.is_main_process:
            self.trainer = Trainer()
            return
        # The plan and the DAG are many objects and little garbage, and at exit none is worth a search.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        with Messages().ending_on_user_errors():
            request = read_request(*scheduler.config_arguments(workflow), uses_conda=scheduler.uses_conda(workflow))
        self._messages = Messages(request.messages_fd)
        self.trainer = Trainer(verbose=request.verbose)
        assessor = Assessor(request.plan, self.trainer.errors)
        self.targets = Targets(workflow, request, assessor, self._claim_folder)
        self.reporter = Reporter(request, assessor, self._messages)
        if request.messages_fd is None:
            for notice in request.plan.notices():
                self._messages.say(notice)
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()

    def _claim_folder(self) -> None:
        """Before the DAG is built, so that what another run finishes meanwhile is not trained again."""
        if scheduler.runs_jobs(self._workflow):
            with self._messages.ending_on_user_errors():
                scheduler.adjust(self._workflow)
                if lock_folder():
                    scheduler.remove_stale_lock(self._workflow)

    def start(self, log: str) -> None:
        """The work of the rule `start`."""
        assert isinstance(self.targets, Targets) and self.reporter
        jobs = scheduler.training_jobs(self._workflow)
        pending = [self.targets.cell(name, repeat=repeat) for name, repeat, has_to_run in jobs if has_to_run]
        with self._messages.ending_on_user_errors():
            if not (self._workflow.non_local_exec or scheduler.uses_conda(self._workflow)):
                self.trainer.launcher.warm_up(
                    [cell.spec for cell in pending if not (cell.repeat or cell.spec.cuda_probe)]
                )
            self.reporter.withdraw_outdated(scheduler.report_kinds(self._workflow), pending)
            for cell in pending:
                # A job that Snakemake holds incomplete has its spec, and does not wait for this one.
                if self.targets.cell_to_train(cell.name, repeat=cell.repeat):
                    cell.lay_out(afresh=self.targets.is_forced(cell))
            write_atomically(Path(log), "".join(f"to train: {cell.folder}\n" for cell in pending))
        self.reporter.watch(pending, len(jobs) - len(pending))


def _interrupt_when_stdin_closes() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
