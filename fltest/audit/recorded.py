"""The audit of a whole trace, as the record of a run."""

import time
from typing import Any

from fltest._base.arrays import digest
from fltest._base.seeds import stable_hash
from fltest.audit.auditor import Auditor
from fltest.records.cells import Metrics
from fltest.records.reports import TRACE_ENGINE, RunResult
from fltest.strategies import Strategy
from fltest.trace.reader import Trace


def audit_trace(trace: Trace, strategy: Strategy, name: str, params: dict[str, Any]) -> RunResult:
    """Judge every round. `name` and `params` label the run; the trace adds its size to them."""
    start = time.perf_counter()
    auditor = Auditor(strategy, trace.initial, trace.header)
    history: dict[int, Metrics] = {}
    clients = set()
    for round in trace.rounds():
        auditor.check(round)
        history[round.number] = {"weights_digest": digest(round.result)}
        clients |= {reply.client for reply in round.replies}
    auditor.audit.seconds = time.perf_counter() - start
    run_id = stable_hash([params, history])
    return RunResult(
        run_id=run_id,
        run_name=name,
        logical_key=run_id,
        framework="recorded",
        engine=TRACE_ENGINE,
        aggregation="user",
        status="success",
        duration_seconds=auditor.audit.seconds,
        params={"num_clients": len(clients), "num_rounds": len(history), **params},
        final=history[max(history)],
        history=history,
        audit=auditor.audit,
        num_classes=0,
        folder=str(trace.folder),
    )
