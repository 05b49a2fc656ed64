"""Imported by the fork server: does once what every cell would otherwise do."""

import contextlib
import gc
import importlib
import os

from fltest.attacks import ATTACKS
from fltest.cell.edits import files_of_part
from fltest.cell.environment import SHARED, installed_versions
from fltest.cell.sandbox import PRELOAD
from fltest.config.backends import backends
from fltest.config.job import Job
from fltest.defenses import DEFENSES
from fltest.records.cells import CellRecord
from fltest.records.findings import Audit, Finding
from fltest.strategies import STRATEGIES
from fltest.trace.format import Header, ReplyEntry

gc.disable()  # imports make no garbage worth the search
for module in ("numpy.random", "fltest.cell.run", "fltest.federation.facade", *os.environ.get(PRELOAD, "").split()):
    with contextlib.suppress(Exception):  # the cell that needs it imports it again, and reports the error
        importlib.import_module(module)
for record in (Job, CellRecord, Audit, Finding, Header, ReplyEntry):
    record.model_rebuild()
for params in {**STRATEGIES, **ATTACKS, **DEFENSES}.values():
    params.model_rebuild()
installed_versions()  # which also loads the backends' descriptors
for part in (SHARED, *backends()):
    files_of_part(part)
gc.freeze()  # a collection in a child would otherwise touch, and so copy, every page
gc.enable()
