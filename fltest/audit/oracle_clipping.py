"""The clipping strategies' expectation. The adaptive norm is followed as a range, since its count may be noisy."""

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest.audit.expectation import SIGMAS, Expectation, deviation_range, mean_bound, norm_tolerance
from fltest.strategies import AdaptiveClipping, FixedClipping
from fltest.strategies.base import Round
from fltest.strategies.clipping import clipped_mean, clipped_shares, update_norms

Range = tuple[float, float]


def clipping_expectation(
    strategy: FixedClipping, round: Round, state: tuple[Range, float] | None, found: Weights
) -> Expectation:
    (low, high), previous = state or ((strategy.clip_norm, strategy.clip_norm), strategy.clip_norm)
    norms, tolerance = update_norms(round), norm_tolerance(round)
    clip_norm = low if low == high else _likeliest_norm(strategy, round, norms, found, (low, high))
    shares = clipped_shares(round, norms, clip_norm)
    bound = mean_bound(round, shares)
    for name in bound:
        if name in round.floats:
            moved = np.tensordot(shares, np.abs(round.stack(name) - round.model[name]), axes=1)
            bound[name] = bound[name] + tolerance * moved
    noise = strategy.noise_deviation(clip_norm, len(norms))
    if isinstance(strategy, AdaptiveClipping):
        if noise:  # the noise's deviation measures the norm that was used
            least, most = deviation_range(sum(round.model[name].size for name in round.floats))
            low, high = max(low, clip_norm / most), min(high, clip_norm / least)
        blur = SIGMAS * strategy.count_stddev
        low, high = (
            strategy.next_clip_norm(low, np.sum(norms <= high * (1 + tolerance)) + blur, len(norms)),
            strategy.next_clip_norm(high, np.sum(norms <= low * (1 - tolerance)) - blur, len(norms)),
        )
    return Expectation(
        value=clipped_mean(round, norms, clip_norm),
        bound=bound,
        shares=shares,
        noise=noise,
        state=((low, high), clip_norm),
        facts={"clip_norm": clip_norm, "previous_clip_norm": previous, "norms": norms},
    )


def _likeliest_norm(strategy: FixedClipping, round: Round, norms: np.ndarray, found: Weights, within: Range) -> float:
    before = flatten(round.model, round.floats)
    updates = np.stack([flatten(reply, round.floats) - before for reply in round.replies])
    step = flatten(found, round.floats) - before
    gram, along, whole = updates @ updates.T, updates @ step, step @ step

    def cost(clip_norm: float) -> float:
        shares = clipped_shares(round, norms, clip_norm)
        squares = whole - 2 * shares @ along + shares @ gram @ shares
        sigma = strategy.noise_deviation(clip_norm, len(norms))
        return float(squares / (2 * sigma**2) + step.size * np.log(sigma) if sigma else squares)

    low, high = within
    for _ in range(6):
        grid = np.geomspace(low, high, 65)
        best = int(np.argmin([cost(clip_norm) for clip_norm in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 64)]
    return float(grid[best])
