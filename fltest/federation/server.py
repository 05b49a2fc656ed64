"""The end of each round: the new model is recorded, audited and evaluated."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest._base.rounds import Round
from fltest.audit.attendance import check_participation
from fltest.audit.auditor import Auditor
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.records.cells import ARRAYS_FOLDER, KEPT_FOLDER, Metrics
from fltest.trace.format import ReplyEntry, round_folder
from fltest.trace.reader import Trace
from fltest.trace.writer import write_aggregate, write_failing_round


@dataclass
class Memory:
    """All that is carried from one round's end to the next."""

    model: Weights
    auditor: Auditor
    client_metrics: dict[str, float]


class RoundCloser:
    """Reads the trace as it grows, and drops each round once it is judged unless the job keeps the trace."""

    def __init__(self, job: Job, trace: Trace, status: CellStatus, evaluate: Callable[[Weights, int], Metrics]) -> None:
        self._job, self._trace, self._status, self._evaluate = job, trace, status, evaluate
        auditor = Auditor(job.spec.strategy.definition(job.spec.base_dir), trace.initial, trace.header)
        self.memory = Memory(trace.initial, auditor, {})

    def close(self, number: int, model: Weights) -> None:
        """End the round with this global model. A client that is missing or repeated ends the cell."""
        job, trace, memory, start = self._job, self._trace, self.memory, time.perf_counter()
        entries = trace.entries(number)
        if job.records_arrays:
            write_aggregate(trace.folder, number, model)
        if job.audit:
            self._audit(trace.round(number, memory.model))
            memory.auditor.audit.seconds += time.perf_counter() - start + sum(entry.seconds for _, entry in entries)
            self._status.save_audit(memory.auditor.audit)
        if absence := check_participation(number, trace.deliveries(entries), trace.drawn(number)):
            raise FLTestError(absence.message)
        federated = {f"federated_{name}": value for name, value in trace.round_entry(number).reported.items()}
        if not job.keep_trace:
            shutil.rmtree(round_folder(trace.folder, number))
        memory.model = model
        memory.client_metrics |= _weighted_means([entry for _, entry in entries if entry.status == "ok"])
        self._status.add_round(number, {**self._evaluate(model, number), **federated, **memory.client_metrics})

    def _audit(self, round: Round) -> None:
        auditor = self.memory.auditor
        auditor.check(round)
        finding = auditor.audit.finding
        if finding and finding.round == round.number:
            write_failing_round(self._trace.folder.parent / KEPT_FOLDER / ARRAYS_FOLDER, round, auditor.expected)


def _weighted_means(entries: list[ReplyEntry]) -> dict[str, float]:
    """Of each metric, over the clients that have it."""
    means = {}
    for name in dict.fromkeys(name for entry in entries for name in entry.metrics):
        having = [entry for entry in entries if name in entry.metrics]
        total = sum(entry.weight for entry in having)
        means[name] = sum(entry.metrics[name] * (entry.weight / total) for entry in having)
    return means
