"""The server's side of an app's cell: each round and evaluation is audited and stored as it ends."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, digest, float_names
from fltest._base.rounds import Reply, Round
from fltest.apps.calls import Answer, Numbers
from fltest.apps.evaluation import ReportedMetrics
from fltest.apps.laws import Aggregate
from fltest.apps.rounds import Server, StrategyAudit, written_definition
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.records.cells import ARRAYS_FOLDER, KEPT_FOLDER, TRACE_FOLDER, Metrics
from fltest.records.findings import Audit
from fltest.trace.writer import write_failing_round, write_round, write_start

_USUAL_METRICS = {"accuracy": r"(^|[-_])acc(uracy)?$", "loss": r"(^|[-_])loss$"}


class RoundRecorder:
    """Rounds are counted from 1 over the whole run, also where an app runs one strategy after another."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch, self._status = job, scratch, CellStatus(scratch)
        self.number = 1  # of the round that is under way
        self.model: Weights | None = None  # None until the first one goes out, or when the app may start afresh
        self._audits: list[StrategyAudit] = []
        self._strategy: Any = None
        self._open: tuple[Round, Server] | None = None
        self._metrics: Metrics = {}
        self._reported = ReportedMetrics()
        self._unseen: list[int] = []
        self._has_kept_arrays = False
        self._seconds = 0.0

    def begin(
        self,
        strategy: Any,
        server: Server,
        sent: Weights,
        replies: Sequence[Reply],
        received: Sequence[Weights | None],
        aggregate: Aggregate | None = None,
    ) -> None:
        """The replies are in, and `strategy` is about to aggregate them. `sent` is the model that went out."""
        start, spec = time.perf_counter(), self._job.spec
        if not self._audits or strategy is not self._strategy:
            override = spec.strategy.definition(spec.base_dir) if "strategy" in spec.stated else None
            self._audits.append(StrategyAudit(server, override, sent, replies[0].arrays))
            self._strategy, self.model = strategy, None
            if self.number == 1:
                self._status.add_params(
                    {"strategy": spec.strategy.written() if override else written_definition(server)}
                )
                if self._job.keep_trace:
                    write_start(self._scratch / TRACE_FOLDER, self._audits[0].header, self._audits[0].initial)
        round = self._audits[-1].round(self.number, self.model or sent, replies, received)
        if aggregate and self._job.audit:
            self._audits[-1].test_laws(round, aggregate)
        self._open = round, server
        self._seconds += time.perf_counter() - start

    def end(self, result: Weights | None) -> None:
        """The new global model, or None if it was not seen."""
        assert self._open is not None
        start, (round, server), self._open = time.perf_counter(), self._open, None
        audit = self._audits[-1]
        round = replace(round, result=result or {})
        if self._job.audit:
            audit.check(round, server)
            if result and not self._has_kept_arrays and audit.audit().finding:
                self._has_kept_arrays = True
                write_failing_round(self._scratch / KEPT_FOLDER / ARRAYS_FOLDER, round, audit.expected)
        if self._job.keep_trace and result:
            write_round(self._scratch / TRACE_FOLDER, replace(round, result=audit.view(result)))
        self._seconds += time.perf_counter() - start
        self._advance(result)

    def end_unseen(self, result: Weights) -> None:
        """A round in which no model came back that FLTest can read."""
        self._unseen.append(self.number)
        self._advance(result or None)

    def _advance(self, result: Weights | None) -> None:
        self.model, self.number = result, self.number + 1
        model = result or {}
        total = sum(float(model[name][np.isfinite(model[name])].sum(dtype=np.float64)) for name in float_names(model))
        self._metrics = {"weights_digest": digest(model) if result else "not seen", "gm_weight_sum": total}
        self._save()

    def evaluation(self, answers: Sequence[Answer], reported: Numbers, place: str) -> None:
        """What the server reports of the clients' evaluation, after the last round that ended."""
        if self._metrics and answers:
            self._reported.look_at(self.number - 1, answers, reported, place)
            for usual, pattern in _USUAL_METRICS.items():
                if names := [name for name in reported if re.search(pattern, name, re.IGNORECASE)]:
                    self._metrics[usual] = float(reported[min(names, key=lambda name: ("train" in name, len(name)))])
            self._save()

    def _save(self) -> None:
        self._status.add_round(self.number - 1, self._metrics)
        whole = Audit(checks=self._reported.checks(), seconds=self._seconds)
        whole.inconclusive = dict.fromkeys(self._unseen, "no reply holds a readable model, as under secure aggregation")
        whole.is_built_in = all(audit.server.is_built_in for audit in self._audits)
        for part in (audit.audit() for audit in self._audits):
            for finding in part.findings:
                whole.add(finding)
            whole.inconclusive |= part.inconclusive
            whole.error_over_bound |= part.error_over_bound
            whole.warnings = list(dict.fromkeys(whole.warnings + part.warnings))
            whole.notes = list(dict.fromkeys(whole.notes + part.notes))
            whole.laws = whole.laws or part.laws
        self._status.save_audit(whole)
