"""Does each tier aggregate its members by its own definition, and do all tiers together give the flat mean?

A *tier*, such as an edge server, gets a model as a client does, has its members train, and replies with an aggregate.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fltest._base.arrays import Weights, digest, is_close, layout_problem
from fltest._base.causes import Cause
from fltest._base.rounds import ClientId, Reply, Round
from fltest.checks._check import RoundCheck, Rounds
from fltest.checks.delivery import OTHER_MODEL
from fltest.diagnosis.aggregates import Aggregates
from fltest.diagnosis.comparison import Comparison
from fltest.diagnosis.large import aggregates_for
from fltest.diagnosis.lineage import Lineage
from fltest.records.findings import Audit, Finding, Unchecked
from fltest.strategies import Strategy, strategy_named
from fltest.strategies._asynchronous import MODEL_TAKEN_FOR_UPDATE
from fltest.strategies._bounds import Expectation, weighted_mean
from fltest.strategies.fedavg import FedAvg

WRONG_TIER_WEIGHT = Cause(
    "wrong_tier_weight",
    "A tier's weight is not the sum of its members' weights, so the tiers together do not give the flat mean.",
    "A client's influence depends on which tier it is in.",
    "Have each tier pass on the total of the examples that it has aggregated.",
)


class Tiers(RoundCheck):
    """A tier may aggregate several times in a round. Each of its aggregates is then what its members get next."""

    order, stage = 66, "aggregation"

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds)
        self._aggregates: dict[ClientId, Aggregates] = {}
        self._flat: list[bool] = []  # for each round with tiers, whether it could be compared with the flat mean

    def look_at(self, round: Round) -> Iterator[Finding]:
        if not round.tiers:
            return
        findings = [finding for name in round.tiers for finding in self._of_tier(round, name)]
        yield from findings or self._together(round)

    def _of_tier(self, round: Round, name: ClientId) -> Iterator[Finding]:
        tier, own = round.tiers[name], next((reply for reply in _all_replies(round) if reply.client == name), None)
        if own is None or any(layout_problem(one.arrays, round.model) for one in (own, *tier.members)):
            self._aggregates.setdefault(name, self._against(FedAvg())).unjudged[round.number] = (
                f"tier {name} has no reply of its own, or one with other tensors"
            )
            return
        aggregates = self._aggregates.setdefault(name, self._against(strategy_named(*tier.definition)))
        turns = _turns(tier.members)
        starts, known = (
            [own.start or round.model, *(some[0].start or {} for some in turns[1:])],
            len(aggregates.findings),
        )
        for start, replies, result in zip(starts, turns, [*starts[1:], own.arrays], strict=True):
            if odd := next((one for one in replies if not is_close(one.start or start, start)), None):
                message = f"client {odd.client} did not receive the model of its tier {name}"
                yield Finding(round=round.number, stage="delivery", cause=OTHER_MODEL, message=message)
                return
            aggregates.look_at(replace(round, model=dict(start), replies=replies, result=dict(result), deliveries=()))
        for finding in aggregates.findings[known:]:
            yield finding.model_copy(update={"message": f"in tier {name}, {finding.message}"})

    def _against(self, definition: Strategy) -> Aggregates:
        return aggregates_for(definition, self.rounds.initial, Lineage(self.rounds.initial))

    def _together(self, round: Round) -> Iterator[Finding]:
        """Means of means are the mean of all, where each tier aggregates once and weighs as much as its members."""
        definitions = [self.rounds.definition or FedAvg(), *(one.strategy for one in self._aggregates.values())]
        are_means = all(type(one) is FedAvg for one in definitions)
        self._flat.append(are_means and all(len(_turns(one.members)) == 1 for one in round.tiers.values()))
        if not self._flat[-1]:
            return
        flat = replace(round, replies=[one for one in _all_replies(round) if one.client not in round.tiers])
        if not flat.weights.any() or _gives(round, mean := weighted_mean(flat, flat.shares), len(round.tiers)):
            return
        top = weighted_mean(round, round.shares)
        added = Expectation(value=_sum(round.model, mean.value), bound=_sum(mean.bound, mean.bound))
        if _gives(round, added, len(round.tiers)):
            message = "the tiers sent their whole models, which were added to the global one as differences"
            yield self.finding(round, MODEL_TAKEN_FOR_UPDATE, message, reproduced=True)
        elif _gives(round, top, 0):  # otherwise the server's own formula fails, and says more
            tiers = [one for one in _all_replies(round) if one.client in round.tiers]
            counts = (f"{one.client} has {one.weight:g} for {_examples(round, one):g} examples" for one in tiers)
            message = f"the result is not the mean of all clients, as the tiers' weights are off: {', '.join(counts)}"
            yield self.finding(round, WRONG_TIER_WEIGHT, message, reproduced=True)

    def report(self, audit: Audit) -> Sequence[Finding]:
        for aggregates in self._aggregates.values():
            audit.inconclusive |= aggregates.unjudged
        if not all(self._flat):
            why = "some tier is no plain FedAvg, or aggregates several times in a round"
            audit.unchecked.append(Unchecked(what="the tiers together against the flat mean", why=why))
        if self._aggregates and not self.findings:
            flat = ", and all together against the flat mean" * all(self._flat)
            audit.notes.append(f"{len(self._aggregates)} tier(s) were each judged by their definition{flat}")
        return self.findings


def _all_replies(round: Round) -> list[Reply]:
    """Return the replies to the server, and then those to each tier."""
    return [*round.replies, *(reply for tier in round.tiers.values() for reply in tier.members)]


def _turns(members: Sequence[Reply]) -> list[list[Reply]]:
    """Return a tier's replies by the aggregation that they went into. One ends where the members get a new model."""
    ordered = sorted(members, key=lambda reply: reply.turn)
    if len({reply.client for reply in ordered}) == len(ordered):
        return [list(members)]
    return [list(some) for _, some in itertools.groupby(ordered, lambda reply: digest(reply.start or {}))]


def _gives(round: Round, expected: Expectation, tiers: int) -> bool:
    """Each level of tiers adds a mean's rounding."""
    widened = replace(expected, bound={name: (1 + min(tiers, 3)) * bound for name, bound in expected.bound.items()})
    return not Comparison(round, widened, {}, may_pass_on=True).failing


def _sum(first: Weights, second: Weights) -> Weights:
    return {name: np.add(array, second[name], dtype=np.float64) for name, array in first.items()}


def _examples(round: Round, reply: Reply) -> float:
    tier = round.tiers.get(reply.client)
    return sum(_examples(round, member) for member in tier.members) if tier else reply.weight
