"""Rules that choose clients by their distances (Blanchard et al. 2017; El Mhamdi et al. 2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, digest
from fltest._base.hooks import RunFacts
from fltest._base.model import Count, Natural
from fltest.strategies.base import Round, Strategy


def squared_distances(round: Round, names: Sequence[str]) -> np.ndarray:
    size = len(round.replies)
    distances = np.zeros((size, size))
    for name in names:
        rows = round.stack(name).reshape(size, -1)
        for client in range(size - 1):
            gaps = rows[client + 1 :] - rows[client]
            distances[client, client + 1 :] += np.einsum("ij,ij->i", gaps, gaps)
    return distances + distances.T


def krum_scores(distances: np.ndarray, among: Sequence[int], num_byzantine: int) -> np.ndarray:
    # Bulyan's last picks would have no neighbour left to be scored on; they get one.
    neighbours = max(1, len(among) - num_byzantine - 2)
    return np.sort(distances[np.ix_(among, among)], axis=1)[:, 1 : neighbours + 1].sum(axis=1)


def plain_shares(chosen: Sequence[int], num_clients: int) -> np.ndarray:
    return np.bincount(chosen, minlength=num_clients) / len(chosen)


def _by_content(round: Round) -> list[int]:
    """An order for breaking ties that does not depend on the order of the replies."""
    return sorted(range(len(round.replies)), key=lambda client: digest(round.replies[client]))


class Krum(Strategy):
    """The client with the least summed squared distance to its n − f − 2 nearest."""

    num_byzantine: Natural = 1

    def selected(self, num_clients: int) -> int:
        return 1

    def clash(self, facts: RunFacts) -> str | None:
        if facts.num_clients < self.num_byzantine + 3:
            return f"num_byzantine {self.num_byzantine} needs num_clients of {self.num_byzantine + 3} or more"
        if self.selected(facts.num_clients) > facts.num_clients:
            return "num_selected exceeds num_clients"
        return None

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        clients = _by_content(round)
        scores = krum_scores(squared_distances(round, round.floats), clients, self.num_byzantine)
        best = np.argsort(scores, kind="stable")[: self.selected(len(clients))]
        return round.mean(plain_shares([clients[place] for place in best], len(clients))), None


class MultiKrum(Krum):
    """The plain mean of Krum's best `num_selected` (default n − f)."""

    num_selected: Count | None = None

    def selected(self, num_clients: int) -> int:
        return self.num_selected or num_clients - self.num_byzantine


class Bulyan(Strategy):
    """Krum picks n − 2f, one at a time; by coordinate, the mean of the n − 4f closest to their median."""

    num_byzantine: Natural = 1

    def clash(self, facts: RunFacts) -> str | None:
        needed = 4 * self.num_byzantine + 3
        if facts.num_clients < needed:
            return f"num_byzantine {self.num_byzantine} needs num_clients of {needed} or more"
        return None

    def windows(self, picked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each run of n − 4f neighbouring values: its summed distance to the median, and its mean."""
        values = np.sort(picked, axis=0)
        gaps = np.abs(values - np.median(values, axis=0))
        width = len(values) - 2 * self.num_byzantine
        runs = [slice(start, start + width) for start in range(2 * self.num_byzantine + 1)]
        return np.stack([gaps[r].sum(axis=0) for r in runs]), np.stack([values[r].mean(axis=0) for r in runs])

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        distances = squared_distances(round, round.floats)
        left, picked = _by_content(round), []
        while len(left) > 2 * self.num_byzantine:
            picked.append(left.pop(int(np.argmin(krum_scores(distances, left, self.num_byzantine)))))
        model = {}
        for name in round.model:
            spreads, means = self.windows(round.stack(name)[picked])
            model[name] = np.take_along_axis(means, np.argmin(spreads, axis=0, keepdims=True), axis=0)[0]
        return model, None
