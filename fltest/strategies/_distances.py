"""What rules share that choose replies by their distances."""

from collections.abc import Sequence

import numpy as np

from fltest._base.arrays import digest
from fltest._base.rounds import Round

MAX_TIES = 2000  # only clients that send the same model tie this often, and then any choice serves
COUNTERS_IN_DISTANCE = "integer buffers, such as BatchNorm's batch counter, were counted in the distances"


def squared_distances(round: Round, names: Sequence[str]) -> np.ndarray:
    """Between every two replies, over the tensors named."""
    size = len(round.replies)
    distances = np.zeros((size, size))
    for name in names:
        rows = round.stack(name).reshape(size, -1)
        for client in range(size - 1):
            gaps = rows[client + 1 :] - rows[client]
            distances[client, client + 1 :] += np.einsum("ij,ij->i", gaps, gaps)
    return distances + distances.T


def krum_scores(distances: np.ndarray, among: Sequence[int], num_byzantine: int) -> np.ndarray:
    """Each reply's summed squared distance to its nearest neighbours `among` those places."""
    # Bulyan's last picks would have no neighbour left to be scored on; they get one.
    neighbours = max(1, len(among) - num_byzantine - 2)
    return np.sort(distances[np.ix_(among, among)], axis=1)[:, 1 : neighbours + 1].sum(axis=1)


def plain_shares(chosen: Sequence[int], num_clients: int) -> np.ndarray:
    """Equal shares for the replies at these places, and none for the rest."""
    return np.bincount(chosen, minlength=num_clients) / len(chosen)


def by_content(round: Round) -> list[int]:
    """An order for breaking ties that does not depend on the order of the replies."""
    return sorted(range(len(round.replies)), key=lambda client: digest(round.replies[client].arrays))
