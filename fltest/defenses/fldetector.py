"""FLDetector (Zhang et al. 2022, algorithms 1 to 3): attackers' updates do not follow from their last ones."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from fltest._base.hooks import Params
from fltest._base.model import Count


class FLDetector(Params):
    """Scores each client over `window_size` rounds, and from `start_round` excludes the higher of two clusters."""

    window_size: Count = 10
    start_round: Count = 50
    max_clusters: Count = 10
    gap_samples: Count = 20


def hessian_times(vector: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """By L-BFGS in its compact form. The rows are the model's last steps, and the changes of the global update."""
    sigma = changes[-1] @ steps[-1] / (steps[-1] @ steps[-1])
    products = steps @ changes.T
    lower = np.tril(products, -1)
    middle = np.block([[sigma * steps @ steps.T, lower], [lower.T, -np.diag(np.diag(products))]])
    basis = np.concatenate([sigma * steps, changes])
    return sigma * vector - np.linalg.lstsq(middle, basis @ vector)[0] @ basis


def _cluster_costs(values: np.ndarray) -> np.ndarray:
    """[i, j] is the sum of squares of the sorted values from i up to j about their mean."""
    sums, squares = (np.concatenate([[0], np.cumsum(one)]) for one in (values, values**2))
    sizes = np.arange(len(sums)) - np.arange(len(sums))[:, None]
    costs = squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(sizes, 1)
    return np.where(sizes > 0, np.maximum(costs, 0), np.inf)


def _log_dispersions(values: np.ndarray) -> np.ndarray:
    """Of one cluster, and of the best two. In one dimension, k-means is solved exactly."""
    costs = _cluster_costs(np.sort(values))
    return np.log(np.array([costs[0, -1], np.min(costs[0] + costs[:, -1])]) + 1e-12)


def suspects(scores: np.ndarray, most: int, samples: int, rng: "np.random.Generator") -> np.ndarray:
    """Which scores lie in the higher of two clusters, if the gap statistic (Tibshirani et al. 2001) finds several.

    It takes the least k whose gap is no worse than the next one's, so whether k is 1 follows from the first two.
    """
    span = np.ptp(scores)
    if min(most, len(scores) - 1) < 2 or not span:
        return np.zeros(len(scores), bool)
    scores = (scores - scores.min()) / span
    by_chance = np.array([_log_dispersions(rng.random(len(scores))) for _ in range(samples)])
    gaps = by_chance.mean(axis=0) - _log_dispersions(scores)
    if gaps[0] >= gaps[1] - by_chance[:, 1].std() * np.sqrt(1 + 1 / samples):
        return np.zeros(len(scores), bool)
    ranked = np.sort(scores)
    costs = _cluster_costs(ranked)
    return scores >= ranked[np.argmin(costs[0] + costs[:, -1])]


class Detection:
    """The server's side, from round to round. Like the paper's, it stops looking once it has found some clients."""

    def __init__(self, params: FLDetector, rng: "np.random.Generator") -> None:
        self.found: set[int] = set()
        self._params, self._rng = params, rng
        self._models: deque[np.ndarray] = deque(maxlen=params.window_size + 2)
        self._updates: Mapping[int, np.ndarray] = {}
        self._distances: dict[int, deque[float]] = {}

    def look_at(self, round: int, model: np.ndarray, updates: Mapping[int, np.ndarray]) -> None:
        """Take in the model that went out, and each client's gradient: that model less its own."""
        self._models.append(model)
        steps = np.diff(np.stack(self._models), axis=0)
        known = [client for client in updates if client in self._updates]
        # The global update of a round is the step that followed it, turned round.
        if len(steps) > 1 and known and np.isfinite(steps).all() and steps[-2].any():
            change = hessian_times(steps[-1], steps[:-1], -np.diff(steps, axis=0))
            distances = np.array([np.linalg.norm(self._updates[one] + change - updates[one]) for one in known])
            if not np.isfinite(distances).all():
                distances = 1.0 * ~np.isfinite(distances)
            for client, distance in zip(known, distances / (distances.sum() or 1), strict=True):
                self._distances.setdefault(client, deque(maxlen=self._params.window_size)).append(distance)
        self._updates = updates
        if round >= self._params.start_round and self._distances:
            scores = np.array([np.mean(some) for some in self._distances.values()])
            is_suspect = suspects(scores, self._params.max_clusters, self._params.gap_samples, self._rng)
            self.found = {client for client, flag in zip(self._distances, is_suspect, strict=True) if flag}
