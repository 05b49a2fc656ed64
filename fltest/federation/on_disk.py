"""What each process of a cell finds through the scratch folder."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from safetensors.numpy import load_file

from fltest._base import usercode
from fltest._base.arrays import Weights
from fltest.config.job import Job
from fltest.config.spec import code_references
from fltest.federation.context import Context
from fltest.federation.imports import ImportWatcher
from fltest.federation.server import RoundCloser
from fltest.federation.status import CellStatus
from fltest.records.cells import KEPT_FOLDER, SPEC_FILE, TRACE_FOLDER
from fltest.tasks.classification import ClassificationTask
from fltest.trace.format import RECEIVED_FILE, SENT_FILE, ReplyEntry
from fltest.trace.writer import write_arrays, write_reply, write_start


class CellContext(Context):
    """The job, its task, and where the trace and the status are written."""

    def __init__(self, scratch: Path) -> None:
        self._job = Job.model_validate_json((scratch / SPEC_FILE).read_bytes())
        super().__init__(self._job.spec, scratch)
        self._status = CellStatus(scratch)
        self._imports = ImportWatcher(self._job, scratch)

    @cached_property
    def task(self) -> ClassificationTask:
        """Built on first use, so that an error in the data or the model is recorded as the cell's."""
        return ClassificationTask(self.spec, Path(self._job.data_dir), self.scratch / KEPT_FOLDER)

    @cached_property
    def _closer(self) -> RoundCloser:
        return RoundCloser(self._job, self.scratch, self._status, self.task)

    def start_trace(self) -> None:
        """Record the initial model, and what the spec asks of every round."""
        write_start(self.scratch / TRACE_FOLDER, self.header(), self.task.initial)
        for warning in self.task.warnings:
            self.add_warning(warning)

    def open_round(self) -> int:
        return self._status.open_round()

    @contextmanager
    def recording_errors(self, where: str = "") -> Iterator[None]:
        try:
            yield
            for name, digest in self._imports.new_files():
                self._status.add_imported(name, digest)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            files = [usercode.locate(name, self.spec.base_dir) for name in code_references(self.spec)]
            self.add_error((f"{where}: " if where else "") + usercode.describe(error, files))
            raise

    def training(self, client: int, round: int) -> AbstractContextManager[None]:
        return self._status.training(client, round)

    def _kept_file(self, client: object) -> Path:
        """In a file, as simulators do not keep a client in one process."""
        return self.scratch / "clients" / f"{client}.safetensors"

    def kept_by(self, client: int) -> Weights:
        return load_file(self._kept_file(client)) if self._kept_file(client).exists() else {}

    def add_reply(self, entry: ReplyEntry, received: Weights, sent: Weights, kept: Weights) -> None:
        if kept:
            write_arrays(self._kept_file(entry.client), kept)
        arrays = {RECEIVED_FILE: received, SENT_FILE: sent} if self._job.records_arrays else {}
        write_reply(self.scratch / TRACE_FOLDER, self.open_round(), entry, arrays)

    def close_round(self, model: Weights) -> None:
        self._closer.close(self.open_round(), model)

    def add_warning(self, message: str) -> None:
        self._status.add_warning(message)

    def add_error(self, message: str) -> None:
        self._status.add_error(message)
