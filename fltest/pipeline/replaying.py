"""Making one failure of an app again: first in the foreground for a debugger, and then in an audit for the verdict."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fltest._base.errors import INTERRUPTED, CannotRunError, FLTestError
from fltest._base.files import write_atomically
from fltest.cell.sandbox import ENVIRONMENT, INPUT_VARIABLE
from fltest.checks._replay import PROBED_ROUNDS
from fltest.config.apps import PLAIN
from fltest.config.job import Job
from fltest.config.spec import app_of
from fltest.judging.outcomes import describe, detail_of
from fltest.pipeline.interpreter import cell_command
from fltest.pipeline.launcher import FIRST_HASH_SEED, Launcher, describe_status
from fltest.records.cells import FAILURE_FILE, METRICS_FILE, SPEC_FILE, CellRecord, read_cell
from fltest.records.findings import Finding, Verdict
from fltest.records.replays import CRASHED, FOCUS_VARIABLE, SECRETS_FILE, Focus, inputs_folder
from fltest.testing.privacy import privacy_verdicts


@dataclass(frozen=True)
class Replayed:
    """Whether the failure is still there, and the evidence."""

    is_there: bool
    evidence: str


def _record_in(folder: Path) -> CellRecord | None:
    return next((read_cell(folder / name) for name in (METRICS_FILE, FAILURE_FILE) if (folder / name).exists()), None)


def _checks(record: CellRecord) -> list[Verdict]:
    return [*record.audit.checks, *privacy_verdicts(record)] if record.audit else []


def _failures(record: CellRecord) -> dict[str, Finding | None]:
    """Return the first finding of each cause. A crash has none."""
    found = [*(record.audit.findings if record.audit else ()), *(check.finding for check in _checks(record))]
    failures: dict[str, Finding | None] = {CRASHED: None} if record.error and not record.cannot_run else {}
    for finding in filter(None, found):
        failures.setdefault(finding.cause, finding)
    return failures


class Replay:
    """`folder` is the one that holds an app's spec.json and its record. Without a cause, the first is taken."""

    def __init__(self, folder: Path, cause: str | None) -> None:
        record = _record_in(folder) if (folder / SPEC_FILE).exists() else None
        job = record and Job.model_validate_json((folder / SPEC_FILE).read_bytes())
        if not (record and job and job.spec.app):
            raise FLTestError(
                f"{folder} holds no app's audit; copy the command that `fltest audit` prints at a failure"
            )
        if not (failures := _failures(record)):
            raise FLTestError(f"nothing failed in {folder}")
        self.cause = cause or next(iter(failures))
        if self.cause not in failures:
            raise FLTestError(f"{folder} has no failure {cause}; it has {', '.join(failures)}")
        self._record, self._finding = record, failures[self.cause]
        self.others = [name for name in failures if name != self.cause]
        self.round = self._finding.round if self._finding else len(record.history) + 1
        self._inputs = inputs_folder(record.run_id, job.spec.base_dir)
        secrets = job.secrets_file and self._inputs / SECRETS_FILE
        if secrets and not secrets.exists():
            raise FLTestError(f"the secrets of the run in {folder} are not kept on this machine; audit the app again")
        # Its code is meant to have changed, and nothing of these runs is kept.
        fresh: dict[str, object] = {"fingerprinted_at": None, "user_files": [], "is_cached": False, "keep_trace": False}
        self._job = job.model_copy(update=fresh | {"secrets_file": secrets and str(secrets), "is_replay": True})
        self._framework = app_of(job.spec).framework

    def run(self, tell: Callable[[str], None], *, has_pdb: bool, from_start: bool) -> Replayed:
        """Raises FLTestError if it cannot tell, and KeyboardInterrupt if the user quits the debugger."""
        focus = Focus(
            cause=self.cause,
            round=self.round,
            stage=self._finding.stage if self._finding else None,
            inputs=None if from_start or not self._inputs.exists() else self._inputs,
            steps_in=has_pdb and self._finding is not None,
            has_post_mortem=has_pdb,
        )
        tell(f"replaying {self.cause}: {self._what(focus)}")
        has_raised = self._in_foreground(focus)
        # The recorded inputs are the old code's, and a call that runs alone lacks its past. So only an audit can tell.
        rounds = max(self.round, PROBED_ROUNDS)
        if self._finding and rounds < len(self._record.history) and self._framework != PLAIN:
            tell(f"auditing {rounds} rounds, to see whether it is still there")
            if (finding := _failures(self._audit(rounds)).get(self.cause)) is not None:
                return Replayed(True, "\n".join(describe(finding)))
        tell("auditing the whole run, to see whether it is still there")
        found = self._verdict(self._audit(None))
        if focus.inputs and self.cause == CRASHED and found.is_there != has_raised:
            what = (
                "did not stop; --from-start shows this error" if found.is_there else "stopped on its old inputs alone"
            )
            return Replayed(found.is_there, f"{found.evidence}\nthe replay above {what}")
        return found

    def _what(self, focus: Focus) -> str:
        names = [file.name for file in focus.inputs.iterdir() if file.name != SECRETS_FILE] if focus.inputs else []
        if self.cause in names:
            whose = f"of client {self._finding.client}" if self._finding else "that stopped"
            return f"the call {whose} in round {self.round}, from its recorded inputs"
        if any(name.startswith("reply") for name in names):
            return f"the server up to round {self.round}, with that round's recorded replies"
        return f"the app from its start, up to round {self.round}"

    def _in_foreground(self, focus: Focus) -> bool:
        """Return whether the app stopped with an error, which it has then shown."""
        variables = {"PYTHONHASHSEED": FIRST_HASH_SEED, INPUT_VARIABLE: "0", FOCUS_VARIABLE: focus.model_dump_json()}
        before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the app and its debugger
        with tempfile.TemporaryDirectory() as folder:
            write_atomically(Path(folder, SPEC_FILE), self._job.model_copy(update={"audit": False}).model_dump_json())
            try:
                command = [*cell_command(self._job.spec), "--replay", folder]
                status = subprocess.call(command, env={**os.environ, **ENVIRONMENT, **variables})
            finally:
                signal.signal(signal.SIGINT, before)
        if status == INTERRUPTED:
            raise KeyboardInterrupt
        return bool(status)

    def _audit(self, rounds: int | None) -> CellRecord:
        spec, launcher = self._job.spec, Launcher()
        if rounds:
            spec = spec.model_copy(update={"num_rounds": rounds, "stated": tuple({*spec.stated, "num_rounds"})})
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            write_atomically(Path(folder, SPEC_FILE), self._job.model_copy(update={"spec": spec}).model_dump_json())
            try:
                status = pool.submit(launcher.run, Path(folder)).result()
            finally:
                launcher.stop_all()
            if not (record := _record_in(Path(folder))):
                raise CannotRunError(f"it could not run: {describe_status(status, Path(folder))}")
        return record

    def _verdict(self, record: CellRecord) -> Replayed:
        """A failure is gone only if what found it was made again, and holds."""
        if self.cause in (failures := _failures(record)):
            finding = failures[self.cause]
            return Replayed(True, "\n".join(describe(finding)) if finding else str(record.error))
        if record.error or not record.audit:
            raise FLTestError(f"cannot tell whether {self.cause} is gone, as the app now stops: {record.error}")
        question = next((check.name for check in _checks(self._record) if check.cause == self.cause), None)
        answers = [check for check in _checks(record) if check.name == question]
        if question and not (answers and all(check.status == "PASS" for check in answers)):
            why = next((check.message for check in answers if check.status != "PASS"), "that check was not made")
            raise FLTestError(f"cannot tell whether {self.cause} is gone; {question}: {why}")
        is_judged = self.round in record.history and self.round not in record.audit.inconclusive
        if self._finding and not question and not is_judged:
            why = record.audit.inconclusive.get(self.round, "it did not run")
            raise FLTestError(f"cannot tell whether {self.cause} is gone, as round {self.round} was not judged: {why}")
        checked = [detail_of(check) for check in answers]
        others = f"; the app fails with {', '.join(failures)}" if failures else ""
        return Replayed(False, (checked[0] if checked else f"{len(record.history)} rounds ran without it") + others)
