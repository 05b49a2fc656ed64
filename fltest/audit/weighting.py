"""The client weights that a framework really used, fitted from its result, and what they mean."""

from dataclasses import dataclass

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest.audit.expectation import Expectation
from fltest.strategies.base import Round

MAX_ELEMENTS = 50_000


@dataclass(frozen=True)
class Fit:
    """found ≈ Σ shares·replies + leftover·(previous global model)."""

    shares: np.ndarray
    leftover: float


def fit_shares(found: Weights, expected: Expectation, round: Round) -> Fit | None:
    """None unless some weighting reproduces the result to rounding, and only one does."""
    names = [name for name in round.trainable if name in round.floats] or round.floats
    stride = sum(round.model[name].size for name in names) // MAX_ELEMENTS + 1
    before, after, bound = (flatten(weights, names)[::stride] for weights in (round.model, found, expected.bound))
    updates = [flatten(reply, names)[::stride] - before for reply in round.replies]
    basis = np.stack([*updates, before], axis=1)
    solution, _, rank, _ = np.linalg.lstsq(basis, after - before)
    misfit = np.abs(basis @ solution - (after - before))
    allowed = 4 * bound * max(1.0, float(np.abs(solution).sum())) + 1e-3 * np.abs(after - before).mean()
    if rank < basis.shape[1] or np.any(misfit > allowed):
        return None
    return Fit(solution[:-1], float(1 + solution[-1] - solution[:-1].sum()))


def _clients(places: np.ndarray) -> str:
    return ("client " if len(places) == 1 else "clients ") + ", ".join(map(str, places))


def explain_shares(fit: Fit, expected: np.ndarray, counts: np.ndarray, batch_size: int) -> tuple[str, str] | None:
    """A cause and a sentence; None if the fitted weights are the expected ones."""
    found = fit.shares
    close = 1e-3 / len(found)

    def proportional_to(weights: np.ndarray) -> bool:
        return bool(weights.sum() and np.allclose(found, weights / weights.sum(), rtol=0, atol=close))

    if np.allclose(found, expected, rtol=0, atol=close) and abs(fit.leftover) < close:
        return None
    if abs(found.sum() - 1) > 1e-3:
        if abs(found.sum() + fit.leftover - 1) < 1e-3 and 0 < fit.leftover < 1:
            return "earlier_round_mixed_in", (
                f"{fit.leftover:.0%} of the result is the previous global model, "
                "as when the accumulator is not reset between rounds"
            )
        return "weights_not_normalised", f"the weights sum to {found.sum():.3g}, not 1"
    used, wanted = np.abs(found) > close, expected > 0
    if not wanted.all() and not np.array_equal(used, wanted):
        chosen, right = _clients(np.flatnonzero(used)), _clients(np.flatnonzero(wanted))
        return "wrong_selection", f"it chose {chosen}; the definition chooses {right}"
    if proportional_to(wanted.astype(float)):
        return "unweighted", "all clients were weighted equally"
    if proportional_to(expected * used):
        return "client_dropped", f"the aggregate leaves out {_clients(np.flatnonzero(wanted & ~used))}"
    if proportional_to(counts * wanted):
        return ("weighted_by_examples", "the chosen clients were weighted by examples; the definition is a plain mean")
    if any(proportional_to(whole(counts / batch_size) * wanted) for whole in (np.ceil, np.floor)):
        return "weighted_by_steps", "clients were weighted by steps and not by examples"
    for client in range(len(found)):
        if proportional_to(expected * (1 + (np.arange(len(found)) == client))):
            return "client_counted_twice", f"client {client} was counted twice"
    if np.allclose(np.sort(found), np.sort(expected), rtol=0, atol=close):
        return "counts_mispaired", "the example counts were paired with the wrong clients"
    return "other_weights", "the clients were given other weights, which follow no known pattern"
