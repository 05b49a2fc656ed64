"""Finding out whether a result that is within its bounds has earned a PASS.

A bound can be so wide, as in 16 bits, that a wrong aggregate would be within it too.
"""

import math
from collections.abc import Iterator

import numpy as np

from fltest.diagnosis.comparison import Comparison
from fltest.diagnosis.health import non_finite_senders
from fltest.strategies._precision import FLOAT32, coarsest, precision_of

STANDARD_ERRORS = 4.5


def doubt(comparison: Comparison) -> str | None:
    """Return the reason for doubt, or None if the round is judged in full."""
    if comparison.is_empty:
        return "training has diverged, and no finite value that a client changed is left to compare"
    if unjudged := comparison.unjudged:
        count = sum(int(mask.sum()) for mask in unjudged.values())
        why = "non-finite" if non_finite_senders(comparison.round) else "huge or earlier non-finite"
        return (
            f"{why} values leave the definition without a number for {count:,} element(s), as in {next(iter(unjudged))}"
        )
    if comparison.expected.doubt:
        return comparison.expected.doubt
    if noise := comparison.expected.noise:
        is_hidden = comparison.rounding > noise / 2
        return (
            f"the noise is too small to tell from rounding in {coarsest(comparison.round).name}" if is_hidden else None
        )
    return _closer_rival(comparison)


def _closer_rival(comparison: Comparison) -> str | None:
    """A 16-bit bound can be as wide as an update. Rounding does not lean towards another aggregate; a mistake does."""
    round, expected = comparison.round, comparison.expected
    epsilons = {name: precision_of(round, name).epsilon for name in round.layout.floats}
    names = [name for name, epsilon in epsilons.items() if epsilon > FLOAT32.epsilon]
    if not names:
        return None
    found, value, bound = (
        comparison.flat(weights, names) for weights in (round.result, expected.value, expected.bound)
    )
    epsilon = comparison.flat({name: np.full(round.model[name].shape, epsilons[name]) for name in names}, names)
    # Summed in float32 and rounded once, which no implementation can better.
    best = 0.51 * epsilon * np.abs(value) + bound * FLOAT32.epsilon / epsilon + 2.0**-25
    if np.all(np.abs(found - value) <= best):
        return None
    rest = (found - value) / bound
    for name, rival in _rivals(comparison, names):
        if np.isfinite(rival).all() and np.any(np.abs(rival - value) > best):
            towards = (rival - value) / bound
            lean = rest @ towards / (towards @ towards)
            error = math.sqrt(np.mean((rest - lean * towards) ** 2) / (towards @ towards))
            if lean > max(0.5, STANDARD_ERRORS * error):
                return f"the result is within {coarsest(round).name}'s wide bound, but leans towards {name}"
    return None


def _rivals(comparison: Comparison, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    round = comparison.round
    replies, weights = np.stack([comparison.flat(reply.arrays, names) for reply in round.replies]), round.weights
    total = weights @ replies
    yield "the previous model", comparison.flat(round.model, names)
    yield "the unweighted mean", replies.mean(axis=0)
    yield "the weighted mean", total / weights.sum()
    for reply, own, weight in zip(round.replies, replies, weights, strict=True):
        yield f"client {reply.client}'s model", own
        yield f"the mean without client {reply.client}", (total - weight * own) / (weights.sum() - weight)
