"""Writing an app's trace, and showing each of its rounds to the judge as it ends.

Only the tensors that the clients send are recorded. The server may hold more, as with frozen or personal layers.
"""

import re
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, digest, float_names, named_like
from fltest._base.errors import CannotRunError
from fltest._base.mapped import spilled
from fltest._base.rounds import ClientId, Reply
from fltest.apps import debugging
from fltest.apps.forking import patience, replay_in_fork
from fltest.apps.randomness import fixed_entropy, seed_globals
from fltest.checks._replay import PROBED_ROUNDS, Answer, Numbers, Replayed
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.judging.judge import Judge
from fltest.records.cells import ARRAYS_FOLDER, KEPT_FOLDER, TRACE_FOLDER, Metrics
from fltest.records.findings import Finding
from fltest.records.replays import INPUTS_FOLDER
from fltest.trace.arrays import write_failing_round
from fltest.trace.folder import FolderTrace
from fltest.trace.format import EXTRAS, MODEL, CallEntry, Claim, Definition, Header, Server
from fltest.trace.trace import Message

# Has the strategy aggregate these replies, so many rounds after the open one. Returns the new model, which is empty if
# the old one stays, and whether it changed a reply.
AggregateAgain = Callable[[Sequence[Reply], int], tuple[Weights, bool]]
MODELS_OF_PROBES = 12  # that the checks of the clients keep on disk at once, at least
NO_MODEL = "the clients send no model, so no formula applies"
_USUAL_METRICS = {"accuracy": r"(^|[-_])acc(uracy)?$", "loss": r"(^|[-_])loss$"}


def _is_foreign(reply: Weights, model: Weights) -> bool:
    """Whether a reply is something else than the model or a part of it, such as a gradient and a Hessian."""
    model = named_like(model, reply)
    has_other_shapes = any(name in model and model[name].shape != array.shape for name, array in reply.items())
    return any(model[name].ndim for name in float_names(model)) and (has_other_shapes or model.keys().isdisjoint(reply))


class RoundRecorder:
    """Rounds are counted from 1 over the whole run, also where an app runs one strategy after another."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch, self._status = job, scratch, CellStatus(scratch)
        self._trace = FolderTrace(scratch / TRACE_FOLDER)
        self.number = 1  # of the round that is under way
        self.model: Weights | None = None  # None until the first one goes out, or when the app may start afresh
        self._judge: Judge | None = None
        self._strategies: list[Any] = []
        self._like: Weights | None = {}  # the tensors that the last strategy's clients send, if they are the model's
        self._before: Weights = {}
        self._metrics: Metrics = {}
        self._probed_rounds = set(range(PROBED_ROUNDS + 1))  # they stay in the trace
        self._has_kept_arrays = False
        self.inputs = scratch / INPUTS_FOLDER  # of the failures, for `fltest replay`
        self.first_findings: list[Finding] = []  # of each cause, so far

    def add_own_call(self, round: int, entry: CallEntry, given: Message, answer: Answer) -> str:
        """Record what a client's own code was given and gave back, inside its mods. Return the call's id."""
        self._probed_rounds.add(round)
        return self._trace.add_call(round, entry, given, {**answer.others, MODEL: answer.arrays})

    def held(self, record: Weights) -> Weights:
        """Return a recorded call's tensors as the trace holds them, which takes no memory."""
        return self._trace.held(record)

    def add_warning(self, message: str) -> None:
        """Tell the user how the app was understood, where that may be wrong."""
        self._status.add_warning(message)

    def add_unmasked(self, replies: Sequence[Reply], masking: Numbers) -> None:
        """Record the open round's replies as they were before secure aggregation, and the parameters of that."""
        for reply in replies:
            entry = CallEntry(client=reply.client, kind="unmasked", weight=reply.weight)
            self._trace.add_call(self.number, entry, {}, {MODEL: reply.arrays})
        self._trace.note(self.number, masking=masking)

    def _view(self, model: Weights, *, fill: bool = False) -> Weights:
        """Return the tensors that the clients send. With `fill`, zeros stand for those that the server lacks."""
        if (like := self._like) is None:
            return model
        model = named_like(model, like)
        if fill:
            fits = {name for name in like if name in model and model[name].shape == like[name].shape}
            return {name: model[name] if name in fits else np.zeros_like(like[name]) for name in like}
        return {name: model[name] for name in like if name in model}

    def _started(self, server: Server, initial: Weights) -> Judge:
        if self._judge is None:
            spec, dtypes = self._job.spec, {name: array.dtype.name for name, array in initial.items()}
            self._trace.start(Header(dtypes=dtypes, server=server), initial)
            claim = spec.strategy.definition(spec.base_dir) if "strategy" in spec.stated else None
            self._judge = Judge(self._trace.header, claim)
        return self._judge

    def begin(
        self,
        strategy: Any,
        server: Server,
        sent: Weights,
        replies: Sequence[tuple[Reply, Weights | None]],
        again: AggregateAgain | None = None,
        left_out: Callable[[str], object] = lambda name: False,
        told: Numbers | None = None,
    ) -> None:
        """Record the replies that `strategy` is about to aggregate, each with the model that its client received.

        `sent` is the model that went out, and `left_out` tells the tensors that the server is set not to aggregate.
        """
        start, spec, trace = time.perf_counter(), self._job.spec, self._trace
        if not self._strategies:
            self._require_room([reply.arrays for reply, _ in replies])
            self._status.add_params(
                {"strategy": spec.strategy.written() if "strategy" in spec.stated else server.written()}
            )
        if not self._strategies or strategy is not self._strategies[-1]:
            first = replies[0][0].arrays.items()  # only their shapes and types are kept
            self._like = {n: np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in first if not left_out(n)}
            if not (server.claims_definition or "strategy" in spec.stated) and _is_foreign(self._like, sent):
                self._like = None
            self._strategies.append(strategy)
            self.model = None
        changes: dict[str, Any] = {"run": len(self._strategies) - 1}
        if "strategy" in spec.stated:
            changes |= {"definition": Definition.of(spec.strategy), "claims_definition": True}
        if spec.launch.epsilon is not None and not server.claim:  # so it is measured, whatever its names are
            changes["claim"] = Claim(place=server.place or "the server")
        server, self._before = server.model_copy(update=changes), trace.held(self._view(self.model or sent, fill=True))
        judge = self._started(server, self._before)
        if self.number - 1 not in self._probed_rounds and not self._job.keep_trace:
            trace.drop(self.number - 1, self._before)
        for reply, received in replies:
            given = {} if received is None else {MODEL: self._view(received, fill=True)}
            entry = CallEntry(
                client=reply.client,
                weight=reply.weight,
                told=dict(told or {}),
                staleness=reply.staleness,
                turn=reply.turn,
            )
            extras = {EXTRAS: reply.extras} if reply.extras else {}
            trace.add_call(self.number, entry, given, {MODEL: self._view(reply.arrays), **extras})
        trace.note(self.number, server=server)
        if again and self._job.audit:
            judge.replay(trace.round(self.number, self._before), partial(self._replay, again), server)
        judge.seconds += time.perf_counter() - start
        debugging.note_stage(self.number, "aggregation")

    def _require_room(self, replies: Sequence[Weights]) -> None:
        """The first replies show how much disk the audit takes, so a long run does not end for lack of it."""
        spec, size = self._job.spec, max(sum(array.nbytes for array in reply.values()) for reply in replies)
        rounds = spec.num_rounds if "num_rounds" in spec.stated else PROBED_ROUNDS + 1
        further = (rounds if self._job.keep_trace else min(rounds, PROBED_ROUNDS + 1)) - 1
        needed = size * (further * (len(replies) + 1) + MODELS_OF_PROBES)
        if needed > (free := shutil.disk_usage(self._scratch).free):
            raise CannotRunError(
                f"auditing {len(replies)} replies of {size / 1e6:,.0f} MB a round takes {needed / 1e9:.1f} GB more in "
                f"{self._scratch.parent}, which has {free / 1e9:.1f} GB; free some, or set TMPDIR to another disk"
            )

    def _replay(self, again: AggregateAgain, rounds: Sequence[Sequence[Reply]], seed: int) -> Replayed:
        """Aggregating changes the strategy, so it is done on a copy of the process."""

        def work() -> Replayed:
            seed_globals(seed)
            model, digests, is_modified = self._before, [], False
            for ahead, replies in enumerate(rounds):
                with fixed_entropy(seed + ahead):
                    made, has_modified = again(replies, ahead)
                model, is_modified = made or model, is_modified or has_modified
                digests.append(digest(model))
            return Replayed(model, digests, is_modified)

        return spilled(replay_in_fork(work, patience(0)))

    def end(self, result: Weights | None, **fields: Any) -> None:
        """End the round with the new global model, which is None if it was not seen, and its aggregation's fields."""
        if result:
            self._trace.add_aggregate(self.number, self._before, self._view(result), **fields)
        else:
            unseen = "FLTest did not see the model that the server made of it, as no client was sent that"
            self._trace.add_aggregate(self.number, self._before, None, unseen=unseen)
        self._advance(result)

    def end_unseen(self, server: Server, result: Weights) -> None:
        """End a round in which no model came back that FLTest can read."""
        if self._judge is None:
            self._started(server, result)
            self._strategies.append(None)  # the header's model is then no strategy's first
        unseen = "no reply holds a model"
        self._trace.add_aggregate(self.number, None, None, unseen=unseen)
        self._advance(result or None)

    def end_without_formula(self, rounds: int, clients: Sequence[ClientId], why: str = NO_MODEL) -> None:
        """End all rounds of a federation whose server has aggregated no model, such as one for statistics."""
        server = Server(place="the server", definition=None, claims_definition=False)
        while self.number <= rounds:
            self.end_unjudged(server, clients, why, has_formula=False)

    def end_unjudged(self, server: Server, clients: Sequence[ClientId], why: str, *, has_formula: bool) -> None:
        """End a round of these clients in which no aggregate was seen."""
        if self._judge is None:
            self._started(server, {})
            self._strategies.append(None)  # the header's model is then no strategy's first
        self._trace.add_aggregate(self.number, None, None, unseen=why, has_formula=has_formula, drawn=list(clients))
        self._advance(None)

    def _advance(self, result: Weights | None) -> None:
        assert self._judge
        start, judge, round = time.perf_counter(), self._judge, self._trace.round(self.number)
        if self._job.audit:
            judge.look_at(round, self._trace.server(self.number))
            if round.result and not self._has_kept_arrays and judge.audit().finding:
                self._has_kept_arrays = True
                write_failing_round(self._scratch / KEPT_FOLDER / ARRAYS_FOLDER, round, judge.expected)
        judge.seconds += time.perf_counter() - start
        self.model, self.number, model = result, self.number + 1, result or {}
        total = sum(float(model[name][np.isfinite(model[name])].sum(dtype=np.float64)) for name in float_names(model))
        self._metrics = {"weights_digest": digest(model) if result else "not seen", "gm_weight_sum": total}
        self._save(judge)
        debugging.note_end(self.number - 1, is_evaluated=False)

    def evaluation(self, answers: Sequence[tuple[ClientId, Answer]], reported: Numbers, place: str) -> None:
        """Record the clients' evaluation of the last round's model, and what the code at `place` reports of it."""
        if not (self._judge and self._metrics and answers):
            return
        trace, number = self._trace, self.number - 1
        if trace.aggregation(number).reporter is None:
            for client, answer in answers:
                trace.add_call(number, answer.entry(client, "evaluate"), {}, {})
            trace.note(number, reported=reported, reporter=place)
            self._judge.look_at_evaluation(trace.round(number), trace.server(number))
        for usual, pattern in _USUAL_METRICS.items():
            if names := [name for name in reported if re.search(pattern, name, re.IGNORECASE)]:
                self._metrics[usual] = float(reported[min(names, key=lambda name: ("train" in name, len(name)))])
        self._save(self._judge)
        debugging.note_end(number, is_evaluated=True)

    def _save(self, judge: Judge) -> None:
        self._status.add_round(self.number - 1, self._metrics)
        self._status.save_audit(audit := judge.audit())
        self.first_findings = audit.first_findings
