"""Playing one scenario on one backend, and having the judge look at its trace.

That is a *trial*. Where the judge asks for a replay, the scenario is played again with its last round changed.
"""

import gc
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fltest._base.arrays import Weights, conform, digest, update_of
from fltest._base.causes import CATALOGUE
from fltest._base.rounds import Reply, Round
from fltest.apps.randomness import seed_globals
from fltest.checks._replay import Replayed, ReplayError
from fltest.checks.participation import missing_round
from fltest.config.spec import RunSpec
from fltest.diagnosis.failures import is_clear_stop
from fltest.federation.facade import run_backend
from fltest.federation.in_memory import MemoryContext
from fltest.hunting.watchdog import Watchdog
from fltest.judging.judge import Judge
from fltest.judging.outcomes import HANG, crash_kind
from fltest.records.findings import Audit, Finding
from fltest.tasks.synthetic import Scenario, Update

_FAINT = 10  # bounds
_WATCHDOG = Watchdog()


class Symptom(NamedTuple):
    """One way in which a trial failed. `part` is what is wrong: a stage, "buffers", "crash" or "hang"."""

    cause: str
    part: str
    round: int
    is_vague: bool
    finding: Finding | None

    @property
    def kind(self) -> str:
        """A name that is shared by the symptoms which may be of one fault."""
        return self.part if self.is_vague and self.finding else self.cause


@dataclass
class Trial:
    """A scenario and what came of it. `refusal` says how the server turned a hostile reply away without an error."""

    scenario: Scenario
    context: MemoryContext
    audit: Audit
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None

    @property
    def hangs(self) -> bool:
        """Whether it had to be ended, which is no answer to any input."""
        return self.context.hangs

    @property
    def stop(self) -> str | None:
        """The error, if it is a rightful answer to a client's failure."""
        error, replies = self.context.error, self.context.round_so_far().replies
        is_clear = error and not self.hangs and is_clear_stop(error, [reply.status for reply in replies])
        return error if is_clear else None

    @cached_property
    def symptoms(self) -> list[Symptom]:
        """The first symptom of each kind, up to the round after which the model or the server's state is spoilt."""
        found = [self._symptom(finding) for finding in self.audit.findings]
        if self.context.error and not self.stop:
            cause, part = (HANG, "hang") if self.hangs else (crash_kind(self.context.error), "crash")
            found.append(Symptom(cause, part, self.context.open_round(), True, None))
        last = min((one.round for one in found if one.is_vague or one.part == "health"), default=math.inf)
        # A value that came through makes all else in its round wrong too.
        is_poisoned = any(one.round == last and one.part == "health" and one.cause != "infinity_lost" for one in found)
        firsts: dict[str, Symptom] = {}
        for one in found:
            if one.round < last or (one.round == last and not (is_poisoned and one.is_vague and one.part != "health")):
                firsts.setdefault(one.kind, one)
        return list(firsts.values())

    def _symptom(self, finding: Finding) -> Symptom:
        layout, is_aggregate = self.context.shared.layout, finding.stage == "aggregation"
        is_buffer = is_aggregate and finding.tensor in layout.dtypes and finding.tensor not in layout.trainable
        # In 16 bits, or off by little more than rounding, a few numbers fit many explanations.
        is_coarse = not {"float16", "bfloat16"}.isdisjoint(layout.dtypes.values())
        is_coarse |= finding.error is not None and finding.error < _FAINT * (finding.bound or 0)
        is_described = CATALOGUE[finding.cause].is_vague or (is_aggregate and (is_coarse or not finding.reproduced))
        is_vague = is_described and not (is_aggregate and self.audit.laws)
        return Symptom(finding.cause, "buffers" if is_buffer else finding.stage, finding.round, is_vague, finding)


def play(spec: RunSpec, scratch: Path, scenario: Scenario) -> MemoryContext:
    """Have the spec's backend run the scenario. An error ends up in the context."""
    context = MemoryContext(spec, scratch, scenario)
    _freeze_imports(len(sys.modules))
    with suppress(Exception, SystemExit), np.errstate(all="ignore"), _WATCHDOG.watching(context.add_hang):
        run_backend(context)
    return context


@lru_cache(maxsize=1)
def _freeze_imports(num_modules: int) -> None:
    """Flower and APPFL collect garbage several times in a round, and would search all that has been imported.

    `num_modules` is only the cache's key, so that this runs again after new imports.
    """
    gc.collect()
    gc.freeze()


def judge_of(context: MemoryContext, rounds: Iterable[Round]) -> Judge:
    """Return a judge that has looked at these rounds of that federation."""
    header = context.trace.header
    judge = Judge(header, context.strategy if header.server.claims_definition else None)
    judge.start(context.trace.round(1))
    for round in rounds:
        judge.look_at(round)
    return judge


def _aggregate_again(spec: RunSpec, context: MemoryContext, rounds: Sequence[Sequence[Reply]], seed: int) -> Replayed:
    """Play the scenario again with these rounds in place of its last. The earlier ones build up the server's state."""
    scenario, kept = context.scenario, len(context.rounds) - 1
    start = conform(context.rounds[-1].model, scenario.initial)

    def update(reply: Reply) -> Update:
        arrays = {name: update_of(array, start[name]) for name, array in reply.arrays.items()}
        return Update(int(reply.client), arrays, int(reply.weight))

    seed_globals(seed)
    updates = [*scenario.rounds[:kept], *(list(map(update, replies)) for replies in rounds)]
    again = play(spec, context.scratch, replace(scenario, rounds=updates, is_serialised=False))
    if again.error or len(again.rounds) < len(updates):
        raise ReplayError(again.error or "the round never finished")
    digests = [digest(round.result) for round in again.rounds[kept:]]
    return Replayed(again.rounds[-1].result, digests, again.rounds[-1].modified_inputs)


def run_trial(spec: RunSpec, scratch: Path, scenario: Scenario) -> Trial:
    """Play the scenario and then judge it, so that an error of the judge's is never taken for the framework's."""
    context = play(spec, scratch, scenario)
    judge = judge_of(context, context.rounds)
    if not context.error and len(context.rounds) == len(scenario.rounds):
        last, places = context.rounds[-1], list(scenario.arrivals(len(context.rounds)))
        arrived = sorted(last.replies, key=lambda one: places.index(int(one.client)) if one.client in places else 0)
        judge.replay(replace(last, replies=arrived), partial(_aggregate_again, spec, context))
    trial = Trial(scenario, context, judge.audit(), [*context.warnings, *judge.aggregates.warnings.of_types().values()])
    if not context.error and len(context.rounds) < len(scenario.rounds):
        trial.audit.add(missing_round(context.open_round(), len(scenario.rounds)))
    elif not context.error and any(finding.round == len(context.rounds) for finding in trial.audit.findings):
        return _unless_refused(trial)
    return trial


def _unless_refused(trial: Trial) -> Trial:
    """A server may leave a non-finite reply out, or skip its round."""
    *earlier, last = trial.context.rounds
    bad = [reply.status == "ok" and not _is_finite_update(reply.arrays, last) for reply in last.replies]
    if not any(bad) or last.result.keys() != last.model.keys():
        return trial
    judge = judge_of(trial.context, earlier)
    if all(np.array_equal(last.result[name], last.model[name]) for name in last.model):
        return replace(trial, audit=judge.audit(), refusal="it skipped the round")
    replies = [replace(reply, status="failed") if out else reply for reply, out in zip(last.replies, bad, strict=True)]
    judge.look_at(replace(last, replies=replies))
    audit = judge.audit()
    if last.number in (*audit.inconclusive, *(finding.round for finding in audit.findings)):
        return trial
    return replace(trial, audit=audit, refusal="it left the reply out")


def _is_finite_update(arrays: Weights, round: Round) -> bool:
    return all(
        np.isfinite(update_of(array, round.model[name])).all() for name, array in arrays.items() if name in round.model
    )
