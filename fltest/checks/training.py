"""Does a framework's own trainer make of a client's batches what FLTest's makes of them?"""

import math
from collections.abc import Iterator, Sequence

from fltest._base.causes import WRONG_TRAINING, Cause
from fltest._base.rounds import Round, TrainingGap
from fltest.checks._check import RoundCheck, Rounds
from fltest.records.findings import Audit, Finding

ROUNDINGS = 8  # each step rounds again, and the probe rounds only the start
SHARE = 1e-3  # of the update: a unit that rounding switches on or off moves a gradient by a whole term

MODEL_TRAINED_OTHERWISE = Cause(
    "model_trained_otherwise",
    "The framework's trainer gives another update than the definition, on the same batches.",
    WRONG_TRAINING,
    "Compare its optimizer, its loss and its extra terms with the algorithm's.",
)
MODEL_REVERSED = Cause(
    "model_reversed",
    "The framework's trainer gives the definition's update with its sign flipped.",
    "Training goes uphill.",
    "Send the trained model minus the received one.",
)
STATE_TRAINED_OTHERWISE = Cause(
    "state_trained_otherwise",
    "The framework's trainer changes the client's state, such as a control variate, in another way.",
    WRONG_TRAINING,
    "Compare how it updates that state with the algorithm's paper.",
)
STATE_REVERSED = Cause(
    "state_reversed",
    "The framework's trainer changes the client's state, such as a control variate, with the wrong sign.",
    "The correction then adds to the drift that it should remove.",
    "Flip the sign of the state's update.",
)


def _bound(gap: TrainingGap) -> float:
    return ROUNDINGS * gap.rounding + SHARE * gap.expected


class Training(RoundCheck):
    """The trace holds how far apart the two are, for the model and for the strategy's state."""

    order, stage = 40, "training"

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds)
        self._blurred: list[int] = []

    def look_at(self, round: Round) -> Iterator[Finding]:
        gaps = [(delivery.client, gap) for delivery in round.deliveries for gap in delivery.training]
        if not all(_bound(gap) < gap.expected / 4 for _, gap in gaps):
            self._blurred.append(round.number)
        for client, gap in gaps:
            if math.isfinite(bound := _bound(gap)) and not gap.difference <= bound:
                is_reversed, is_model = gap.sum <= bound, gap.part == "model"
                causes = (
                    (MODEL_TRAINED_OTHERWISE, MODEL_REVERSED) if is_model else (STATE_TRAINED_OTHERWISE, STATE_REVERSED)
                )
                whose = f"client {client}'s {'update' if is_model else 'change of its state'}"
                what = "is the definition's with its sign flipped" if is_reversed else _described(gap)
                message = f"under the framework's trainer, {whose} {what}"
                yield self.finding(round, causes[is_reversed], message, client=client, reproduced=is_reversed)

    def report(self, audit: Audit) -> Sequence[Finding]:
        reason = "rounding alone changes local training too much to judge the framework's trainer"
        audit.inconclusive |= dict.fromkeys(self._blurred, reason)
        return self.findings


def _described(gap: TrainingGap) -> str:
    if not (gap.expected and math.isfinite(gap.found) and gap.found):
        return f"has length {gap.found:.3g}, and FLTest's on the same batches {gap.expected:.3g}"
    cosine = (gap.sum**2 - gap.difference**2) / (4 * gap.found * gap.expected)
    return (
        f"is {gap.found / gap.expected:.3g} times as long as FLTest's on the same batches, at cosine {cosine:.3f}; "
        f"they are {gap.difference:.2g} apart (bound {_bound(gap):.2g})"
    )
