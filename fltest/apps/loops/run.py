"""Running a script that uses no framework, and recording its federation."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from fltest._base.errors import CannotRunError
from fltest._base.seeds import derive_seed
from fltest.apps.commands import run_as_main
from fltest.apps.debugging import step_in
from fltest.apps.loops.recorded import Recorded
from fltest.apps.loops.recording import RECORDER, Recording
from fltest.apps.preloading import preload_torch
from fltest.apps.randomness import seed_globals
from fltest.checks._replay import SeenEnough
from fltest.config.apps import App
from fltest.config.job import Job
from fltest.config.spec import command_of
from fltest.federation.status import CellStatus
from fltest.records.findings import Audit, Unchecked


def run(job: Job, app: App, scratch: Path) -> Recorded | None:
    """Run the command from the working folder. Return its clients, or None if it could not be followed."""
    status, command = CellStatus(scratch), command_of(job.spec, app)
    recording = Recording(job, scratch, command.target)
    preload_torch()
    seed_globals(derive_seed(job.spec.seed, "script"))
    start = _seconds_of_children()
    step_in()
    if "torch" in sys.modules:
        from fltest.apps.loops.hooks import Hooks

        with Hooks(recording) as hooks, suppress(SeenEnough):
            run_as_main(command)
            hooks.finish(list(vars(sys.modules["__main__"]).values()))
        recording.finish()
    else:
        run_as_main(command)
    if recording.problem or not recording.done:
        why = recording.problem or _why_nothing(recording, has_helpers=_seconds_of_children() > start + 0.05)
        unchecked = Unchecked(what=f"the federation of {command.target}", why=why, how=RECORDER)
        status.save_audit(Audit(understood=f"no federation: {why}", unchecked=[unchecked]))
        return None
    if "num_clients" in job.spec.stated and job.spec.num_clients != recording.roster.count:
        raise CannotRunError(f"the script chooses its {recording.roster.count} clients itself; leave --nodes out")
    audit = status.audit()
    audit.understood = "; ".join(filter(None, [recording.roster.understood(), audit.understood]))
    status.save_audit(audit)
    status.add_params({"num_clients": recording.roster.count})
    return recording.clients


def _seconds_of_children() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system + len(psutil.Process().children())


def _why_nothing(recording: Recording, *, has_helpers: bool) -> str:
    if recording.turns:
        return recording.why_not()
    if has_helpers:
        return "it started other processes, and FLTest follows only its own, in which no torch model was trained"
    return "no torch model was trained, and FLTest follows only those"
