"""FLTest finds bugs in federated-learning frameworks and in the code written on them.

Public, and kept working from release to release: the names in `__all__` here and in
`fltest.core.config`, `fltest.core.orchestrator` and `fltest.testing.differential`, with those of
their members that the manual describes. Every other module and name is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fltest._base.arrays import Examples, Weights
    from fltest._base.errors import ConfigError, FLTestError
    from fltest._base.hooks import Turn
    from fltest.api import Result, audit, hunt, run
    from fltest.config.descriptor import Backend, Engine
    from fltest.federation.facade import Federation
    from fltest.records.cells import read_cell
    from fltest.records.reports import Outcome, RunResult, read_report
    from fltest.tasks.protocol import Task
    from fltest.trace.recorder import Recorder

# Imported on first use: a cell's environment has no Snakemake, and planning must not import torch.
_HOMES = {
    "_base.arrays": ("Examples", "Weights"),
    "_base.errors": ("ConfigError", "FLTestError"),
    "_base.hooks": ("Turn",),
    "api": ("Result", "audit", "hunt", "run"),
    "config.descriptor": ("Backend", "Engine"),
    "tasks.protocol": ("Task",),
    "trace.recorder": ("Recorder",),
    "records.cells": ("read_cell",),
    "records.reports": ("Outcome", "RunResult", "read_report"),
    "federation.facade": ("Federation",),
}
__all__ = [
    "Backend",
    "ConfigError",
    "Engine",
    "Examples",
    "FLTestError",
    "Federation",
    "Outcome",
    "Recorder",
    "Result",
    "RunResult",
    "Task",
    "Turn",
    "Weights",
    "audit",
    "hunt",
    "read_cell",
    "read_report",
    "run",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fltest.{home}"), name)
    raise AttributeError(f"module 'fltest' has no attribute '{name}'")
