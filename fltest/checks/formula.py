"""Is each new global model what the algorithm's formula makes of the replies?

A server that claims a definition is held to it. Any other is compared with its parent's definition and the usual rules.
If it equals none, it has an algorithm of its own, and fails only for a result that no algorithm would want.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fltest._base.arrays import flatten
from fltest._base.causes import CATALOGUE
from fltest._base.rounds import Round
from fltest.checks._check import RoundCheck, Rounds
from fltest.diagnosis.aggregates import Aggregates
from fltest.diagnosis.large import LargeAggregates, aggregates_for
from fltest.diagnosis.lineage import Lineage
from fltest.diagnosis.parts import is_large, sample_if_large, with_models
from fltest.diagnosis.weighting import PREVIOUS_MODEL_ADDED
from fltest.records.findings import Audit, Finding, Unchecked
from fltest.strategies import STRATEGIES, Strategy
from fltest.strategies._causes import NON_FINITE, WEIGHTS_NOT_NORMALISED
from fltest.trace.format import Definition

_NAMES = {definition: name for name, definition in STRATEGIES.items()}
_USUAL = ("fedavg", "median", "trimmed_mean", "krum", "multi_krum")
_PLAIN_MEAN = STRATEGIES["trimmed_mean"].model_validate({"trim": 0})
_FEDNOVA = STRATEGIES["fednova"]
_HOW = "give its formula with --strategy (`strategy:` in a config)"
FEWEST_COUNTS = 3  # different ones; with two, swapped counts are also the weights 1/n, which may be meant


def described(definition: Strategy | None) -> Definition | None:
    """Return a built-in definition as a trace names it."""
    if definition is None:
        return None
    return Definition(name=_NAMES[type(definition)], params=definition.model_dump(exclude_defaults=True))


def name_of(definition: Strategy) -> str:
    """Return a definition's name and parameters, as a config would say them."""
    given = definition.model_dump(exclude_defaults=True)
    shown = {key: value if isinstance(value, bool | str) else format(value, "g") for key, value in given.items()}
    params = ", ".join(f"{key}={str(value).lower()}" for key, value in shown.items())
    return _NAMES[type(definition)] + (f"({params})" if params else "")


class Formula(RoundCheck):
    """`own` follows the server's definition, or FedAvg if it has none."""

    order, stage = 70, "aggregation"

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds)
        definitions = [rounds.definition] if rounds.definition else []
        usual = [STRATEGIES[name]() for name in _USUAL]
        usual[1:1] = [_PLAIN_MEAN, _FEDNOVA()] if rounds.server.is_recovered else []
        definitions += [] if rounds.has_claim else [one for one in usual if one not in definitions]
        self._fitting = list(map(self._against, definitions))
        self._is_large = is_large(rounds.initial)
        for one in self._fitting[1:]:
            if isinstance(one, LargeAggregates):
                one.needs_to_fit = True
        self._fitted: Aggregates | None = None  # against the asynchronous definition that a sample of the steps fits
        self.own = self._fitting[0]
        self._is_delegated = rounds.definition is not None  # in every round so far
        self._doublings = 0  # rounds in which the replies were models, and their mean was added to the model
        self._spread = 1.0  # the largest ratio of two weights in a round
        self._telling: list[int] = []  # the rounds whose replies can tell a mistake from an algorithm

    def _against(self, definition: Strategy) -> Aggregates:
        rounds = self.rounds
        clips, may_refuse = rounds.server.clients_clip, rounds.header.settings_may_change
        return aggregates_for(
            definition, rounds.initial, rounds.lineage, clients_clip=clips, may_refuse_failures=may_refuse
        )

    def look_at(self, round: Round) -> Iterator[Finding]:
        if fitted := self.rounds.fitted:
            self._fitted = self._fitted or self._against(fitted)
            self._fitted.strategy = fitted  # a later step may fix a parameter that the earlier ones left open
            self._fitted.look_at(round)
        if type(definition := self.rounds.definition) is type(self.own.strategy) and definition:
            self.own.strategy = definition  # a scheduler may have changed its parameters
        for aggregates in dict.fromkeys([self.own, *self._fitting]):
            if aggregates is not self.own and self._is_as_own(aggregates.strategy, round):
                aggregates.error_over_bound[round.number] = self.own.error_over_bound[round.number]
            elif aggregates is self.own or self._is_worth_comparing(aggregates, round):
                aggregates.look_at(round)
            else:
                self._fitting.remove(aggregates)
        self._spread = max(self._spread, round.weights.max() / max(1, round.weights.min()))
        if not self.rounds.has_claim:
            self._fitting = list(filter(_fits, self._fitting))
            self.rounds.equals_definition = bool(self._fitting)
            self._is_delegated &= round.is_delegated
            self._telling += [round.number] * (len(set(round.weights) - {0}) >= FEWEST_COUNTS)
            self._doublings += _adds_models(round)
        yield from ()

    def _is_worth_comparing(self, candidate: Aggregates, round: Round) -> bool:
        """A rule that needs a large model whole is tried only if no simpler one fits, and if a sample allows it."""
        if not self._is_large or candidate.strategy.is_elementwise:
            return True
        if any(map(_fits, self._fitting[: self._fitting.index(candidate)])):
            return False
        sample = with_models(round, sample_if_large)
        trial = aggregates_for(candidate.strategy, sample.model, Lineage(sample.model), may_refuse_failures=True)
        trial.look_at(sample)
        return _fits(trial)

    def _is_as_own(self, other: Strategy, round: Round) -> bool:
        """Whether the round equals FedAvg, and the other rule is FedAvg on it. That spares a second comparison."""
        own = self.own
        if type(own.strategy) is not STRATEGIES["fedavg"] or not _fits(own) or round.number in own.unjudged:
            return False
        steps = {float(reply.extras.get("steps", np.nan)) for reply in round.replies}
        is_same = np.ptp(round.weights) == 0 if other is _PLAIN_MEAN else type(other) is _FEDNOVA and len(steps) == 1
        return round.number in own.error_over_bound and bool(is_same)

    def skip(self, round: Round, reason: str) -> None:
        for aggregates in dict.fromkeys([self.own, *self._fitting, self._fitted or self.own]):
            aggregates.skip(round, reason)

    def report(self, audit: Audit) -> Sequence[Finding]:
        place, has_claim = self.rounds.server.place or "the server", self.rounds.has_claim
        departures = [one for one in self.own.findings if one.stage == "aggregation"]
        is_explained = bool(departures) and all(one.reproduced for one in departures)
        self.rounds.is_parents_mistake = not has_claim and self._is_delegated and is_explained
        has_claim |= self.rounds.is_parents_mistake
        fitting = self._fitting
        if self._fitted and self.rounds.fitted and self.rounds.has_stale_reply and _fits(self._fitted):
            fitting = [*fitting, self._fitted]
        has_fit = bool(fitting and fitting[0].error_over_bound)
        if self.rounds.server.is_recovered:
            self._describe(audit, self.own if has_claim else fitting[0] if has_fit else None)
        if not has_claim and not has_fit:
            return self._report_own_algorithm(audit, departures)
        equal = self.own if has_claim else fitting[0]
        audit.error_over_bound |= equal.error_over_bound
        audit.inconclusive |= equal.unjudged
        audit.warnings += equal.warnings.all()
        if self.rounds.server.is_recovered:
            return equal.findings
        if not has_claim:
            audit.notes.append(f"{place} is no strategy that FLTest knows; it equals {name_of(equal.strategy)}")
            if held := len(self.rounds.held_to_laws):
                audit.notes.append(f"{place} was held to the laws of a strategy in {held} replayed round(s)")
        elif self.rounds.is_built_in and type(equal.strategy) in _NAMES:
            audit.notes.append(f"{place} is judged as {name_of(equal.strategy)}")
        return equal.findings

    def _describe(self, audit: Audit, equal: Aggregates | None) -> None:
        """Say what a plain script's server does. Some papers want an unweighted mean, so that is a warning."""
        if equal is None or not equal.error_over_bound:
            is_judged = bool(self.own.error_over_bound)
            audit.understood = "the server's step is none that FLTest knows" if is_judged else audit.understood
            return
        name = "an unweighted mean" if equal.strategy is _PLAIN_MEAN else name_of(equal.strategy)
        departs = any(one.stage == "aggregation" for one in equal.findings)
        audit.understood = f"the server's step {'departs from' if departs else 'equals'} {name}"
        if equal.strategy is _PLAIN_MEAN:
            audit.warnings.append(f"the mean is unweighted, although the shards differ {self._spread:.2g}-fold in size")
        elif self._spread == 1 and equal.strategy.is_weighted:
            why = "the shards of each round have one size"
            audit.unchecked.append(Unchecked(what="whether the mean is weighted", why=why, how="make them unequal"))

    def _report_own_algorithm(self, audit: Audit, departures: list[Finding]) -> Sequence[Finding]:
        place, held = self.rounds.server.place or "the server", self.rounds.held_to_laws
        departures = [] if self.rounds.has_stale_reply else departures  # FedAvg is then nothing to compare with
        mistakes = [one for one in departures if CATALOGUE[one.cause].is_never_meant and one.round in self._telling]
        # A mistake explains every round that departs. An algorithm of its own may resemble one in some.
        mistakes = (
            mistakes
            if {one.round for one in departures if one.round in self._telling} <= {one.round for one in mistakes}
            else []
        )
        # Once may be a server whose clients send differences, while the model is still as small as one of those.
        if self._doublings > 1 and all(one.cause == PREVIOUS_MODEL_ADDED for one in departures):
            mistakes = departures
        if departures or self.own.error_over_bound:
            laws = (
                f"was held to the laws of a strategy in {len(held)} replayed round(s)"
                if held
                else "could not be replayed"
            )
            audit.laws = f"{place} has an algorithm of its own, and {laws}; no formula was checked"
        if audit.laws and not mistakes:
            ratios = self.own.error_over_bound
            agreeing = [round for round in ratios if round not in {one.round for one in departures}]
            if agreeing and (slip := next((one for one in departures if one.cause == WEIGHTS_NOT_NORMALISED), None)):
                name = name_of(self.own.strategy)
                audit.warnings.append(
                    f"{place} equals {name} in round {agreeing[0]}; in round {slip.round}, {slip.message}"
                )
            beside = f" (compared with {name_of(self.own.strategy)}: {departures[0].message})" if departures else ""
            why = f"it equals no definition that FLTest knows{beside}"
            audit.unchecked.append(Unchecked(what=f"the formula of {place}", why=why, how=_HOW))
        elif not audit.laws:
            audit.inconclusive |= self.own.unjudged
            audit.notes += [f"{place} was held to the laws of a strategy in {len(held)} replayed round(s)"] * bool(held)
        return [*mistakes, *(one for one in self.own.findings if one.cause == NON_FINITE)]


def _adds_models(round: Round) -> bool:
    if not round.weights.any() or any(reply.status != "ok" for reply in round.replies):
        return False
    round = with_models(round, sample_if_large)
    model, mean, result = (
        flatten(one, round.layout.floats) for one in (round.model, round.mean(round.shares), round.result)
    )
    size = np.linalg.norm(mean)
    return bool(np.linalg.norm(mean - model) < size / 2 and np.linalg.norm(result - model - mean) < size / 1000)


def _fits(aggregates: Aggregates) -> bool:
    is_judged = any(round not in aggregates.unjudged for round in aggregates.error_over_bound)
    return is_judged and all(finding.stage != "aggregation" for finding in aggregates.findings)
