"""What the rules' input functions ask of the plan."""

import os
import re
import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from fltest._base.files import write_atomically
from fltest._base.seeds import stable_hash
from fltest.config.data import source_of
from fltest.config.job import Job
from fltest.config.spec import RunSpec
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.plan import OWN_FOLDER, RESULTS, Cell
from fltest.pipeline.request import Request
from fltest.pipeline.resources import resources_for
from fltest.pipeline.scheduler import is_forced
from fltest.records.cells import SPEC_FILE
from fltest.records.reports import PAGES

REQUESTED, STARTED = f"{OWN_FOLDER}/requested", f"{OWN_FOLDER}/started"


class JobTargets:
    """In a cluster job, which has no plan. It is asked only about its own cell, whose inputs are ready."""

    report_stem = f"{OWN_FOLDER}/none"

    def page(self, suffix: str) -> str:
        """No page is written there."""
        return self.report_stem + suffix

    def cell_to_train(self, name: str, *, repeat: bool) -> None:
        """Nothing is left to wait for."""

    def spec(self, name: str) -> RunSpec:
        """That of the cell with this folder name."""
        return Job.model_validate_json(next(Path(RESULTS).glob(f"*/{name}/{SPEC_FILE}")).read_bytes()).spec

    def resources(self, name: str) -> dict[str, int]:
        """What the cell asks its scheduler for."""
        return resources_for(self.spec(name), on_cluster=True)


class Targets:
    """In the main process. `claim` is called before anything on disk is looked at."""

    def __init__(self, workflow: Any, request: Request, assessor: Assessor, claim: Callable[[], None]) -> None:
        self._workflow, self._request, self._plan, self._assessor = workflow, request, request.plan, assessor
        self._claim = claim
        self._has_begun = False
        self._to_train: dict[tuple[str, bool], Cell | None] = {}
        self._cells = {cell.name: cell for cell in request.only_cells or request.plan.cells_for("run", "metamorphic")}

    def begin(self) -> None:
        """Once, when Snakemake starts on its DAG: only then is it known whether jobs will run."""
        if not self._has_begun:
            self._has_begun = True
            self._claim()
            write_atomically(Path(REQUESTED), uuid.uuid4().hex)

    @cached_property
    def report_stem(self) -> str:
        """Snakemake reads braces in a path as a wildcard, so for such reports it tracks empty stand-ins."""
        stem = self._plan.stem
        return f"{OWN_FOLDER}/{stable_hash(stem)}" if re.search(r"[{}\n]", stem) else stem

    def page(self, suffix: str) -> str:
        """Snakemake deletes a rule's outputs before it runs, so this is never a file of the user's."""
        return self.report_stem + str(self._plan.reports.page(suffix)).removeprefix(self._plan.stem)

    def cell(self, name: str, *, repeat: bool) -> Cell:
        """The cell of that folder name."""
        self.begin()
        return self._cells[name].repeated() if repeat else self._cells[name]

    def only_cells(self) -> list[str]:
        """The records that the request asks for in place of reports."""
        self.begin()
        return [cell.metrics for cell in self._request.only_cells]

    def kinds(self) -> list[str]:
        """The checks that the request asks for."""
        self.begin()
        return self._plan.kinds

    def require_relations(self) -> None:
        """Refuse a metamorphic check of nothing."""
        self.begin()
        if not self._plan.sweeps:
            raise ValueError("testing.metamorphic: there is no relation to check; add one")

    def cells_of_report(self, kind: str) -> list[str]:
        """The records that one check reads."""
        self.begin()
        return [cell.metrics for cell in self._plan.cells_for(kind)]

    def has_current_report(self, kind: str) -> bool:
        """Snakemake alone would leave a crashed cell be, as a missing intermediate of a report that exists."""
        if is_forced(self._workflow, "check", self._plan.report_path(kind)):
            return False
        return bool(self._assessor.current_report(kind)) and all(map(os.path.exists, self.cells_of_report(kind)))

    def has_pages(self) -> bool:
        """Whether the pages are there to stay."""
        pages = [str(self._plan.reports.page(suffix)) for suffix in PAGES]
        return all(Path(page).exists() and not is_forced(self._workflow, "pages", page) for page in pages)

    def data_source(self, key: str) -> str:
        """What the dataset of that key is made from, as JSON."""
        return source_of(next(cell.spec for cell in self._cells.values() if cell.data_key == key)).model_dump_json()

    def cell_to_train(self, name: str, *, repeat: bool) -> Cell | None:
        """None for a cell whose record is whole, unless it is forced."""
        if (name, repeat) not in self._to_train:
            cell = self.cell(name, repeat=repeat)
            self._to_train[name, repeat] = None if cell.is_cached() and not self.is_forced(cell) else cell
        return self._to_train[name, repeat]

    def is_forced(self, cell: Cell) -> bool:
        """Whether nothing that it has stored may be used."""
        return is_forced(self._workflow, "repeat" if cell.repeat else "train", cell.metrics)

    def spec(self, name: str) -> RunSpec:
        """That of the cell with this folder name."""
        return self._cells[name].spec

    def resources(self, name: str) -> dict[str, int]:
        """What the cell asks its scheduler for."""
        return resources_for(self.spec(name), on_cluster=self._workflow.non_local_exec)
