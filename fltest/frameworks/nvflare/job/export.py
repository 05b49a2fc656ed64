"""From a job.py to the job folder that it makes. It never reaches the simulator or a deployment by itself."""

import runpy
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nvflare.job_config.api import FedJob
from nvflare.recipe.spec import Recipe

from fltest._base.errors import FLTestError


class _Submitted(BaseException):
    """Ends the script where it would run its job."""


def export_script(script: Path, arguments: Sequence[str], target: Path) -> list[str] | int | None:
    """Make `target` the script's job, and return the sites that it asks for. This patches NVFlare, so fork first."""
    export, sites = FedJob.export_job, []

    def exporting(job: Any, job_root: str) -> None:
        shutil.rmtree(target, ignore_errors=True)
        export(job, str(target.with_name("exported")))
        target.with_name("exported").joinpath(job.name).rename(target)

    def simulating(
        job: Any, workspace: Any = None, n_clients: Any = None, clients: Any = None, *_: Any, **__: Any
    ) -> None:
        exporting(job, "")
        sites.append(clients or n_clients)
        raise _Submitted

    def running(recipe: Any, env: Any, *_: Any, **options: Any) -> None:
        recipe.export("", env=env, **options)
        sites.append(getattr(env, "clients", None) or getattr(env, "num_clients", None))
        raise _Submitted

    FedJob.export_job, FedJob.simulator_run, Recipe.run = exporting, simulating, running
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except _Submitted:
        return sites[0]
    except SystemExit as ending:
        if ending.code:
            given = f"with {' '.join(arguments)}" if arguments else "and --run-config gives it arguments"
            raise FLTestError(f"{script.name} exited with {ending.code}, {given}; see its output") from None
    if not target.exists():
        raise FLTestError(f"{script.name} ended without running or exporting a FedJob or a Recipe")
    return None
