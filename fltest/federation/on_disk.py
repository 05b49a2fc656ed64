"""What each process of a cell finds through the scratch folder."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from fltest._base import usercode
from fltest.config.job import Job
from fltest.config.spec import code_references
from fltest.federation.imports import ImportWatcher
from fltest.federation.status import CellStatus
from fltest.records.cells import KEPT_FOLDER, SPEC_FILE, TRACE_FOLDER
from fltest.tasks.classification import ClassificationTask


class CellContext:
    """The job, its task, and where the trace and the status are written."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.job = Job.model_validate_json((scratch / SPEC_FILE).read_bytes())
        self.status = CellStatus(scratch)
        self.trace_folder = scratch / TRACE_FOLDER
        self._imports = ImportWatcher(self.job, scratch)
        self.lock = threading.RLock()  # a process has one model, and some servers call from several threads

    @cached_property
    def task(self) -> ClassificationTask:
        """Built on first use, so that an error in the data or the model is recorded as the cell's."""
        return ClassificationTask(self.job.spec, Path(self.job.data_dir), self.scratch / KEPT_FOLDER)

    def settings(self) -> dict[str, Any]:
        """The task's training settings."""
        spec = self.job.spec
        return {"lr": spec.client_lr, "epochs": spec.client_epochs, "batch_size": spec.client_batch_size}

    @contextmanager
    def recording_errors(self, where: str = "") -> Iterator[None]:
        """Goes around a user's code. Frameworks log an exception and carry on, so it is passed on outside them."""
        try:
            yield
            for name, digest in self._imports.new_files():
                self.status.add_imported(name, digest)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            spec = self.job.spec
            files = [usercode.locate(name, spec.base_dir) for name in code_references(spec)]
            self.status.add_error((f"{where}: " if where else "") + usercode.describe(error, files))
            raise
