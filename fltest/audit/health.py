"""Non-finite values that the server made, spread, or let through."""

from collections.abc import Iterator

import numpy as np

from fltest._base.arrays import is_finite
from fltest._base.rounds import Round
from fltest.audit.comparison import Comparison, non_finite_inputs
from fltest.records.findings import Finding
from fltest.strategies._constants import Masks


def non_finite_senders(round: Round) -> list[str]:
    """The clients whose replies hold such a value."""
    return [str(reply.client) for reply in round.replies if not is_finite(reply.arrays)]


def check_constants(round: Round, constants: Masks, *, is_robust: bool) -> Iterator[Finding]:
    """An infinity that the clients keep, such as a mask's, must stay. A robust rule needs only most of them to."""
    for name, mask in constants.items():
        before, found = round.model[name], round.result[name]
        keeping = (round.stack(name) == before).mean(axis=0)
        lost = mask & (keeping > 0.5 if is_robust else keeping == 1) & (found != before)
        if lost.any():
            yield Finding(
                round=round.number,
                stage="health",
                cause="infinity_lost",
                message=f"the clients kept {before[lost][0]} in {name}, and the server made it {found[lost][0]}",
                tensor=name,
                reproduced=bool(np.isnan(found[lost]).all()),  # as by subtracting the previous model
            )
            return


def check_health(comparison: Comparison) -> Iterator[Finding]:
    """A finding if the result is not finite where it has to be."""
    round, broken = comparison.round, comparison.broken
    if not broken:
        return
    tensor, senders = next(iter(broken)), ", ".join(non_finite_senders(round))
    came_through = all(non_finite_inputs(round, name)[mask].all() for name, mask in broken.items())
    if not senders:
        cause, message = (
            "non_finite",
            f"the clients sent finite values, and the server made {tensor} non-finite (NaN or inf)",
        )
    elif came_through:
        cause, message = (
            "not_withstood",
            f"a non-finite value from client {senders} came through in {tensor}; the rule must withstand it",
        )
    else:
        count = sum(int(mask.sum()) for mask in broken.values())
        cause, message = (
            "non_finite_spread",
            f"a non-finite value from client {senders} spread to {count:,} other elements",
        )
    yield Finding(
        round=round.number,
        stage="health",
        cause=cause,
        message=message,
        tensor=tensor,
        reproduced=cause == "not_withstood",
    )
