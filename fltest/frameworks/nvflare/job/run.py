"""Running an NVFlare job from its copy, and gathering what its sites recorded."""

import multiprocessing
import pickle
import time
from pathlib import Path

from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.apps.calls import ReplayError
from fltest.apps.errors import last_logged_error
from fltest.apps.forking import in_fork
from fltest.apps.randomness import seed_globals
from fltest.apps.run import Recorded
from fltest.apps.workspace import note_outside_code, uses_torch
from fltest.config.apps import App
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.clients import Sites, as_call
from fltest.frameworks.nvflare.job.configs import JobFolder, as_flags
from fltest.frameworks.nvflare.job.export import export_script
from fltest.frameworks.nvflare.job.tasks import SiteCall
from fltest.frameworks.nvflare.private import simulator_runner


def run(job: Job, app: App, scratch: Path) -> Recorded:
    """`app` is the copy, and its folder the working folder."""
    spec, status, folder, asked = job.spec, CellStatus(scratch), scratch / "job", None
    has_torch, is_script = uses_torch(app.folder), app.entry.suffix == ".py"
    if is_script:

        def export() -> list[str] | int | None:
            seed_globals(derive_seed(spec.seed, "export"))
            sites = export_script(app.entry, as_flags(dict(spec.run_config)), folder)
            note_outside_code(status, scratch)
            return sites

        try:
            asked = in_fork(export, spec.timeout)
        except ReplayError as error:
            raise FLTestError(str(error)) from None
    else:
        app.folder.rename(folder)  # NVFlare splits its commands at spaces
    copy = JobFolder(folder)
    sites = copy.choose_sites(spec, asked)
    status.add_params({"num_clients": len(sites)})
    if "num_rounds" in spec.stated:
        copy.set_rounds(spec.num_rounds)
    if spec.run_config and not is_script:
        copy.set_script_arguments(dict(spec.run_config))
    copy.save_with_recorders(scratch, uses_torch=has_torch)
    start = time.perf_counter()
    if ending := _simulate(folder, scratch / "workspace", sites):
        logs = sorted(scratch.glob("workspace/**/log.txt"))
        raise FLTestError(last_logged_error(logs) or f"NVFlare's simulator ended with status {ending}")
    files = sorted(scratch.glob("calls/*.[0-9]"))
    recorded: list[SiteCall] = [pickle.loads(file.read_bytes()) for file in files]
    seed = derive_seed(spec.seed, "probe")
    calls = [as_call(one, int(file.suffix[1:]), seed) for one, file in zip(recorded, files, strict=True)]
    return Recorded(Sites(time.perf_counter() - start), calls, [], [one for call in recorded for one in call.passages])


def _simulate(job: Path, workspace: Path, sites: list[str]) -> int | None:
    multiprocessing.set_start_method("fork", force=True)  # for the server's process, which is spared its imports
    return simulator_runner(
        job_folder=str(job),
        workspace=str(workspace),
        clients=",".join(sites),
        threads=len(sites),  # with fewer, a process is restarted for each task
        max_clients=len(sites),
        log_config="concise",
    ).run()
