"""Running an NVFlare job, and gathering what its sites recorded."""

import json
import multiprocessing
import time
import traceback
from pathlib import Path

from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST
from nvflare.app_common.widgets.component_path_authorizer import CLASS_ALLOW_LIST

from fltest._base.errors import FLTestError
from fltest._base.files import write_atomically
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.errors import last_logged_error, note_error
from fltest.apps.forking import in_fork
from fltest.apps.randomness import seed_globals
from fltest.apps.recording import RoundRecorder
from fltest.checks._replay import ReplayError
from fltest.config.apps import App
from fltest.config.job import Job
from fltest.config.spec import app_settings, command_of
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.clients import Sites, replay_site
from fltest.frameworks.nvflare.job.configs import JobFolder
from fltest.frameworks.nvflare.job.export import copy_job, export_script, guard_deployments
from fltest.frameworks.nvflare.private import simulator_class


def run(job: Job, app: App, scratch: Path) -> Sites:
    """Run the job from the working folder, and return its sites."""
    spec, status, folder, asked = job.spec, CellStatus(scratch), scratch / "job", None
    is_script = not app.components
    guard_deployments(scratch)
    if (focus := debugging.focus()) and (file := debugging.recorded(focus.cause)):
        replay_site(file, Path.cwd(), spec.seed)

    def export() -> list[str] | int | None:
        try:
            seed_globals(derive_seed(spec.seed, "export"))
            return export_script(command_of(spec, app), folder)
        except BaseException as error:  # the app's code
            traceback.print_exc()
            note_error(status, error)
            raise

    if is_script:
        try:
            asked = in_fork(export, spec.timeout)
        except ReplayError as error:
            raise FLTestError(str(error)) from None
    else:
        copy_job(app.folder, folder)
    copy = JobFolder(folder)
    sites = copy.choose_sites(spec, asked)
    status.add_params({"num_clients": len(sites)})
    if "num_rounds" in spec.stated:
        copy.set_rounds(spec.num_rounds)
    if spec.run_config and not is_script:
        copy.set_script_arguments(app_settings(spec))
    copy.save_with_recorders(scratch, uses_torch=app.uses_torch)
    _allow_recorders(scratch / "workspace")
    start = time.perf_counter()
    if ending := _simulate(folder, scratch / "workspace", sites):
        logs = sorted(scratch.glob("workspace/**/log.txt"))
        raise last_logged_error(logs) or FLTestError(f"NVFlare's simulator ended with status {ending}")
    return Sites(RoundRecorder(job, scratch), scratch, time.perf_counter() - start, derive_seed(spec.seed, "probe"))


def _allow_recorders(workspace: Path) -> None:
    """A job without code of its own may name only listed classes. Ours are added to the list, in our own workspace."""
    resources = {"format_version": 2, CLASS_ALLOW_LIST: [*DEFAULT_CLASS_ALLOW_LIST, f"{__package__}."]}
    write_atomically(workspace / "local" / "resources.json.default", json.dumps(resources))


def _simulate(job: Path, workspace: Path, sites: list[str]) -> int | None:
    multiprocessing.set_start_method("fork", force=True)  # for the server's process, which is spared its imports
    return simulator_class()(
        job_folder=str(job),
        workspace=str(workspace),
        clients=",".join(sites),
        threads=len(sites),  # with fewer, a process is restarted for each task
        max_clients=len(sites),
        log_config="concise",
    ).run()
