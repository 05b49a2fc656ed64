"""Holding an implementation with no formula to the laws of a strategy, by playing its scenario again."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fltest._base.arrays import conform, update_of
from fltest._base.rounds import Reply
from fltest.apps.calls import ReplayError
from fltest.apps.laws import Laws, Replayed
from fltest.federation.in_memory import MemoryContext
from fltest.records.findings import Audit
from fltest.tasks.synthetic import Scenario, Update


def hold_to_laws(context: MemoryContext, scenario: Scenario, play: Callable[[Scenario], MemoryContext]) -> Audit:
    """The verdict on the scenario's last round. The earlier ones build up the strategy's state."""
    audit = Audit(laws="held to the laws of a strategy; no formula was checked")
    if context.error or len(context.rounds) < len(scenario.rounds):
        return audit
    last, laws = context.rounds[-1], Laws(str(context.spec.implementation), needs_copy=False)
    start = conform(last.model, scenario.initial)

    def aggregate(replies: Sequence[Reply]) -> Replayed:
        updates = [
            Update(
                int(one.client),
                {name: update_of(one.arrays[name], start[name]) for name in one.arrays},
                int(one.weight),
            )
            for one in replies
        ]
        again = play(replace(scenario, rounds=[*scenario.rounds[:-1], updates], is_serialised=False))
        if again.error or len(again.rounds) < len(scenario.rounds):
            raise ReplayError(again.error or "the round never finished")
        return Replayed(again.rounds[-1].result, modified_inputs=False)

    places = {update.client: place for place, update in enumerate(scenario.rounds[-1])}
    try:
        findings = laws.test(
            replace(last, replies=sorted(last.replies, key=lambda one: places[int(one.client)])), aggregate
        )
    except ReplayError as error:
        audit.inconclusive[last.number] = f"the round could not be played again: {error}"
        return audit
    for finding in findings or laws.final_findings():
        audit.add(finding)
    if laws.doubts:
        audit.inconclusive[last.number] = next(iter(laws.doubts.values()))
    audit.error_over_bound[last.number] = None
    return audit
