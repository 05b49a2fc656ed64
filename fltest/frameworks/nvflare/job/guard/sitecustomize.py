"""Closes NVFlare's ways to a deployment in every Python process that an audited job starts.

Python runs a module of this name at its start, and this folder is put first on the job's `PYTHONPATH`. So the command
`nvflare job submit` is stopped as a call of the same function is. The process may lack FLTest, so none of it is used.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

REFUSALS_VARIABLE = "FLTEST_REFUSALS"  # names the file that gets a line for each
EXPORTING_VARIABLE = "FLTEST_EXPORTING"  # set while job.py runs, which needs no connection of NVFlare's at all
_WAYS = {
    "nvflare.fuel.hci.client.api": ["AdminAPI.__init__"],
    "nvflare.fuel.flare_api.flare_api": ["Session.__init__"],
    "nvflare.recipe.poc_env": ["PocEnv.deploy", "PocEnv.stop"],
    "nvflare.recipe.prod_env": ["ProdEnv.deploy"],
    "nvflare.tool.poc.poc_commands": ["prepare_poc_provision", "_start_poc", "_stop_poc", "_clean_poc", "_run_poc"],
}
_CONNECTIONS = {"nvflare.fuel.f3.cellnet.core_cell": ["CoreCell.__init__"]}


class DeploymentRefused(BaseException):
    """It is no Exception, since NVFlare catches those and tries again."""

    cannot_run = True


def refuse(way: str) -> NoReturn:
    """Note the attempt, and end it."""
    with Path(os.environ.get(REFUSALS_VARIABLE, os.devnull)).open("a", encoding="utf-8") as refusals:
        print(way, file=refusals)
    raise DeploymentRefused(f"{way} would reach a deployment, and FLTest runs a job on the simulator only")


def _ways() -> dict[str, list[str]]:
    return _WAYS | (_CONNECTIONS if os.environ.get(EXPORTING_VARIABLE) else {})


def _close(module: ModuleType) -> None:
    for way in _ways()[module.__name__]:
        owner, _, name = way.rpartition(".")
        shown = way.removesuffix(".__init__")
        setattr(getattr(module, owner) if owner else module, name, lambda *_, _way=shown, **__: refuse(_way))


class _Closer:
    """Closes the ways in a module as soon as it has been imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        """Return what Python would, with one more step after the module has run."""
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _ways() else None
        if spec:
            run = spec.loader.exec_module

            def run_and_close(module: ModuleType) -> None:
                run(module)
                _close(module)

            spec.loader.exec_module = run_and_close
        return spec


def close_ways() -> None:
    """Close those of the modules that are loaded, and of those that will be."""
    sys.meta_path.insert(0, _Closer())
    for name in _ways().keys() & sys.modules.keys():
        _close(sys.modules[name])


if __name__ == "sitecustomize":
    close_ways()
    _others = [folder for folder in sys.path if folder != str(Path(__file__).parent)]
    if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))  # the environment's own
