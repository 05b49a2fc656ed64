"""What the rules ask for: their inputs, parameters and resources."""

import os
import re
import sys
import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from fltest._base.files import write_atomically
from fltest._base.seeds import stable_hash
from fltest.config.datasets import ARRAYS
from fltest.config.job import Job
from fltest.pipeline.fingerprint import data_source
from fltest.pipeline.judge import Judge
from fltest.pipeline.plan import PAGES, RESULTS, Cell
from fltest.pipeline.request import WORKFLOW, Request
from fltest.pipeline.resources import resources_for
from fltest.pipeline.scheduler import is_forced
from fltest.records.cells import SPEC_FILE

OWN_FOLDER = ".snakemake/fltest"


class RuleInputs:
    """A cluster job has no request. It is asked only about its own cell, whose inputs are ready."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._cells: dict[str, Cell] = {}

    def adopt(self, request: Request, judge: Judge) -> None:
        self._request, self._plan, self._judge = request, request.plan, judge
        self._cells = {cell.name: cell for cell in request.only_cells or request.plan.cells_for("run", "metamorphic")}

    def cell(self, name: str, *, repeat: bool) -> Cell:
        return self._cells[name].repeated() if repeat else self._cells[name]

    @cached_property
    def _outdated(self) -> list[str]:
        """A newer input, for what must be made again though its file is there: a damaged record, an old report."""
        write_atomically(Path(OWN_FOLDER, "outdated"), uuid.uuid4().hex)
        return [f"{OWN_FOLDER}/outdated"]

    @cached_property
    def _stem(self) -> str:
        """Snakemake reads braces in a path as a wildcard, so for such reports it tracks empty stand-ins."""
        stem = self._plan.stem
        return f"{OWN_FOLDER}/{stable_hash(stem)}" if re.search(r"[{}\n]", stem) else stem

    def targets(self, wildcards: Any) -> list[str]:
        if self._request.only_cells:
            return [cell.metrics for cell in self._request.only_cells]
        return [*self.reports(wildcards), *(self._stem + suffix for suffix in PAGES)]

    def reports(self, wildcards: Any) -> list[str]:
        self._refuse_other_names(wildcards)
        return [f"{self._stem}_{kind}.json" for kind in self._plan.kinds]

    def metamorphic_report(self, wildcards: Any) -> str:
        if not self._plan.sweeps:
            raise ValueError("testing.metamorphic: there is no relation to check; add one")
        return f"{self._stem}_metamorphic.json"

    def cells_of_report(self, wildcards: Any) -> list[str]:
        self._refuse_other_names(wildcards)
        files = [cell.metrics for cell in self._plan.cells_for(wildcards.kind)]
        # Snakemake would leave a crashed cell alone, as a missing intermediate of a report that exists.
        is_current = self._judge.current_report(wildcards.kind) and all(map(os.path.exists, files))
        return files if is_current else [*files, *self._outdated]

    def _refuse_other_names(self, wildcards: Any) -> None:
        if wildcards.get("stem", self._stem) != self._stem:
            raise ValueError(f"this config's reports start with {self._plan.stem}, not {wildcards.stem}")

    def data_command(self, wildcards: Any) -> list[str]:
        """Snakemake's own `script:` does not quote the interpreter's path."""
        spec = next(cell.spec for cell in self._cells.values() if cell.data_key == wildcards.dataset)
        script = WORKFLOW / "workflow" / "scripts" / "prepare_data.py"
        return [sys.executable, str(script), spec.dataset, str(data_source(spec))]

    def of_cell(self, *, repeat: bool) -> Callable[[Any], list[str]]:
        """A cached cell has none: Snakemake would train it again whenever its data is prepared anew."""

        def inputs(wildcards: Any) -> list[str]:
            if not self._cells:
                return []
            cell = self.cell(wildcards.cell, repeat=repeat)
            data = [f"{cell.data_folder}/{ARRAYS[-1]}.npy"]
            if not Path(cell.metrics).exists() or is_forced(self._workflow):
                return data
            return [] if cell.stored() else [*data, *self._outdated]

        return inputs

    def resource(self, name: str) -> Callable[[Any], int]:
        def amount(wildcards: Any) -> int:
            if cell := self._cells.get(wildcards.cell):
                return resources_for(cell.spec, on_cluster=self._workflow.non_local_exec)[name]
            file = next(Path(RESULTS).glob(f"*/{wildcards.cell}/{SPEC_FILE}"))
            return resources_for(Job.model_validate_json(file.read_bytes()).spec, on_cluster=True)[name]

        return amount
