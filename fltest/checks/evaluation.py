"""Did every client evaluate the new global model, once?"""

from collections import Counter
from collections.abc import Iterator

from fltest._base.arrays import conform, digest
from fltest._base.causes import Cause
from fltest._base.rounds import Round
from fltest.checks._check import RoundCheck
from fltest.records.findings import Finding

WRONG_EVALUATORS = Cause(
    "wrong_evaluators",
    "A client did not evaluate, or evaluated more than once.",
    "The reported metric is not that of the whole federation.",
    "Ask each client once.",
)
WRONG_MODEL_EVALUATED = Cause(
    "wrong_model_evaluated",
    "A client evaluated another model than the round's new one.",
    "The curves describe another model, often that of the round before.",
    "Send the new aggregate for evaluation.",
)


class Evaluators(RoundCheck):
    """It applies where the trace says that every client is to evaluate."""

    order, stage = 60, "evaluation"

    def look_at_evaluation(self, round: Round) -> Iterator[Finding]:
        if not self.rounds.header.evaluates:
            return
        calls = Counter(one.client for one in round.evaluations)
        if odd := [client for client in self.rounds.header.clients or () if calls[client] != 1]:
            yield self.finding(round, WRONG_EVALUATORS, f"client {odd[0]} evaluated {calls[odd[0]]} times, not once")
            return
        new, previous = (digest(conform(model, self.rounds.initial)) for model in (round.result, round.model))
        if other := next((one for one in round.evaluations if one.model != new), None):
            which = "the model from before this round" if other.model == previous else "another model than the new one"
            yield self.finding(
                round, WRONG_MODEL_EVALUATED, f"client {other.client} evaluated {which}", client=other.client
            )
