"""What surrounds a cell that runs a user's code: the protection of files, the notes on what it reads, and its log."""

import os
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fltest._base.errors import CannotRunError
from fltest._base.secrets import is_secret, masked, secrets_among, secrets_in
from fltest.apps.errors import APP_VARIABLE
from fltest.apps.preloading import uses_torch
from fltest.cell.log import MaskedOutput
from fltest.cell.reads import USES, Reads
from fltest.cell.variables import note_variables
from fltest.config.apps import app_files
from fltest.config.job import Job
from fltest.config.spec import app_launch, app_of, app_settings, runs_users_code
from fltest.isolation.monitor import Monitor, Notice
from fltest.isolation.protection import NO_PROTECTION, Protection, allows_made_up_inputs, end_real_run
from fltest.records.cells import CHECKPOINT_FILE, CellRecord
from fltest.records.inputs import INPUTS_FILE, Inputs

SHORTEST_VARIABLE = 8  # of a secret in the environment, where `…_AUTH=basic` is none
_TEXTS = ("error", "message", "warning", "warnings", "notes", "inconclusive", "why")  # they may quote the app


def _masked(value: Any, secrets: list[str], *, is_text: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _masked(one, secrets, is_text=is_text or key in _TEXTS) for key, one in value.items()}
    if isinstance(value, list):
        return [_masked(one, secrets, is_text=is_text) for one in value]
    return masked(value, secrets) if is_text and isinstance(value, str) else value


class Enclosure:
    """The supervisor holds it as a context, and the cell's worker calls `enter` before any code of the user's runs."""

    def __init__(self, job: Job, folder: Path, scratch: Path, *, masks_output: bool = True) -> None:
        spec = job.spec
        self._job, self._folder, self._scratch = job, folder, scratch
        self.app = app_of(spec) if spec.app else None
        self.protection = Protection(scratch, self.app and self.app.folder) if spec.app or spec.implementation else None
        self._secrets: list[str] = []
        self._unmet: str | None = None
        self._inputs: Inputs | None = None
        if self.app and self.protection:
            # The folder is searched here, as the worker's reading would count as the app's.
            files = list(app_files(self.app.folder))
            self.protection.lay_out(files)
            from fltest.apps.requirements import unmet_requirements  # only an app's cell has what that needs

            self._unmet = unmet_requirements(self.app.folder)
            self.app = self.app._replace(entry=self.protection.seen(self.app.entry), uses_torch=uses_torch(files))
            os.environ[APP_VARIABLE] = str(self.app.folder)
            self._secrets = [*secrets_among(self.app.run_config or {}), *secrets_among(app_settings(spec))]
            self._secrets += [secret for text in app_launch(spec).texts() for secret in secrets_in(text)]
            self._secrets += [
                value
                for name, value in os.environ.items()
                if is_secret(name, value) and len(value) >= SHORTEST_VARIABLE
            ]
        self._reads = Reads(job, folder, scratch) if job.is_cached and runs_users_code(spec) else None
        self._earlier = self._take_earlier_inputs() if self._reads else None
        uses = {*(USES if self._reads else ()), *(self.protection.uses_to_observe if self.protection else ())}
        self._monitor = Monitor(uses, self._observe) if uses else None
        self._output = MaskedOutput(self._secrets) if self.app and masks_output else None

    def _take_earlier_inputs(self) -> Inputs | None:
        """A checkpoint is good only while all that its attempt read is unchanged."""
        earlier, checkpoint = Inputs.in_folder(self._folder), self._folder / CHECKPOINT_FILE
        (self._folder / INPUTS_FILE).unlink(missing_ok=True)
        if earlier and checkpoint.exists() and earlier.are_unchanged(self._job.spec.base_dir):
            return earlier
        checkpoint.unlink(missing_ok=True)
        return None

    def _observe(self, notice: Notice) -> int:
        if self._reads:
            path = self.protection.with_real_paths(notice.path) or "/" if self.protection else notice.path
            self._reads.observe(notice.use, path)
        return self.protection.observe(notice) if self.protection else 0

    def enter(self) -> None:
        """Put this process inside. A hunt gives a user's strategy nothing but made-up inputs."""
        if self._output:
            self._output.attach()
        if self.protection:
            self.protection.enter()
        if self._reads:
            note_variables(self._scratch)
        if self._monitor:
            with suppress(OSError):  # then the cell is not cached. Landlock is chosen only where this works.
                self._monitor.attach()
                if self.protection:
                    self.protection.note_monitor()
        if self.protection and self._job.spec.hunt:
            if not allows_made_up_inputs():
                raise CannotRunError(f"no hunt was made: {NO_PROTECTION}")
            end_real_run()

    def completed(self, record: CellRecord) -> CellRecord:
        """Return the finished cell's record without secrets, and with what only the enclosure knows."""
        read = self._inputs.files if self._inputs else {}
        record.imported = {
            name: one.digest
            for name, one in read.items()
            if name.endswith(".py")
            and one.digest
            and str(Path(self._job.spec.base_dir, name)) not in self._job.user_files
        }
        if record.error and self.app and not record.mishap and (unmet := self._unmet):
            record.error, record.cannot_run = f"{record.error}; {unmet}", True
        if record.error and self.protection:
            if obstacle := self.protection.obstacle(record.error):
                record.error, record.cannot_run = f"{record.error}; {obstacle}", True
            record.error = self.protection.with_real_paths(record.error)
        return CellRecord.model_validate(_masked(record.model_dump(), self._secrets)) if self.app else record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        for part in (self._output, self._monitor, self.protection):
            if part:
                part.close()
        if self._reads and self._monitor and self._monitor.saw_everything:
            self._inputs = self._reads.inputs(self._earlier)
            self._inputs.save(self._folder)
