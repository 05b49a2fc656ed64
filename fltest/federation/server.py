"""The end of each round: the new model is recorded, audited and evaluated."""

import shutil
import time

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest._base.rounds import Round
from fltest.audit.attendance import check_participation
from fltest.audit.auditor import Auditor
from fltest.federation.context import CellContext
from fltest.records.cells import ARRAYS_FOLDER, KEPT_FOLDER
from fltest.trace.format import TRACE_VERSION, Header, round_folder
from fltest.trace.reader import Trace
from fltest.trace.writer import write_aggregate, write_failing_round, write_start


def start_trace(cell: CellContext) -> None:
    """Record the initial model, and what the spec asks of every round."""
    spec, layout = cell.job.spec, cell.task.layout
    header = Header(
        format_version=TRACE_VERSION,
        dtypes=dict(layout.dtypes),
        trainable=list(layout.trainable),
        clients=list(range(spec.num_clients)),
        rounds=spec.num_rounds,
        settings={**cell.settings(), "device": spec.device},
        settings_may_change=spec.implementation is not None,
    )
    write_start(cell.trace_folder, header, cell.task.initial)
    for warning in cell.task.warnings:
        cell.status.add_warning(warning)


class RoundCloser:
    """Reads the trace as it grows, and drops each round once it is judged unless the job keeps the trace."""

    def __init__(self, cell: CellContext) -> None:
        self._cell = cell
        self._trace = trace = Trace(cell.trace_folder)
        self._auditor = Auditor(cell.job.spec.strategy.definition(cell.job.spec.base_dir), trace.initial, trace.header)
        self._model = trace.initial
        self._client_metrics: dict[str, float] = {}

    def close(self, number: int, model: Weights) -> None:
        """End the round with this global model. A client that is missing or repeated ends the cell."""
        cell, trace, start = self._cell, self._trace, time.perf_counter()
        entries = trace.entries(number)
        if cell.job.records_arrays:
            write_aggregate(trace.folder, number, model)
        if cell.job.audit:
            self._audit(trace.round(number, self._model))
            self._auditor.audit.seconds += time.perf_counter() - start + sum(entry.seconds for _, entry in entries)
            cell.status.save_audit(self._auditor.audit)
        if absence := check_participation(number, trace.deliveries(entries), trace.header.clients):
            raise FLTestError(absence.message)
        if not cell.job.keep_trace:
            shutil.rmtree(round_folder(trace.folder, number))
        self._model = model
        for _, entry in entries:
            self._client_metrics |= entry.metrics
        cell.status.add_round(number, {**cell.task.evaluate(model, number), **self._client_metrics})

    def _audit(self, round: Round) -> None:
        self._auditor.check(round)
        finding = self._auditor.audit.finding
        if finding and finding.round == round.number:
            write_failing_round(self._cell.scratch / KEPT_FOLDER / ARRAYS_FOLDER, round, self._auditor.expected)
