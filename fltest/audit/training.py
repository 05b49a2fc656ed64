"""Training: a framework's own trainer against FLTest's, on the same batches."""

import math
from collections.abc import Iterator

from fltest._base.rounds import Round, TrainingGap
from fltest.records.findings import Finding

ROUNDINGS = 8  # each step rounds again, and the probe rounds only the start
SHARE = 1e-3  # of the update: a unit that rounding switches on or off moves a gradient by a whole term
_PARTS = {"model": "update", "state": "change of its state"}


def _bound(gap: TrainingGap) -> float:
    return ROUNDINGS * gap.rounding + SHARE * gap.expected


def check_training(round: Round) -> Iterator[Finding]:
    """A finding for each part of a reply that the same batches do not give."""
    for delivery in round.deliveries:
        for gap in delivery.training:
            if math.isfinite(bound := _bound(gap)) and not gap.difference <= bound:
                whose = f"under the framework's trainer, client {delivery.client}'s {_PARTS[gap.part]}"
                is_reversed = gap.sum <= bound
                what = "is the definition's with its sign flipped" if is_reversed else _described(gap)
                yield Finding(
                    round=round.number,
                    stage="training",
                    cause=f"{gap.part}_reversed" if is_reversed else f"{gap.part}_trained_otherwise",
                    message=f"{whose} {what}",
                    reproduced=is_reversed,
                )


def _described(gap: TrainingGap) -> str:
    if not (gap.expected and math.isfinite(gap.found) and gap.found):
        return f"has length {gap.found:.3g}, and FLTest's on the same batches {gap.expected:.3g}"
    cosine = (gap.sum**2 - gap.difference**2) / (4 * gap.found * gap.expected)
    return (
        f"is {gap.found / gap.expected:.3g} times as long as FLTest's on the same batches, at cosine {cosine:.3f}; "
        f"they are {gap.difference:.2g} apart (bound {_bound(gap):.2g})"
    )


def training_doubt(round: Round) -> str | None:
    """Why the comparison shows little, if it does."""
    gaps = (gap for delivery in round.deliveries for gap in delivery.training)
    if all(_bound(gap) < gap.expected / 4 for gap in gaps):
        return None
    return "rounding alone changes local training too much to judge the framework's trainer"
