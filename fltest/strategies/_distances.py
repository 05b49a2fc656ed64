"""What rules share that choose replies by their distances."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fltest._base.arrays import digest, is_finite
from fltest._base.rounds import Round
from fltest.strategies._bounds import UndefinedError, norm_tolerance
from fltest.strategies._precision import FLOAT32, coarsest

MAX_TIES = 2000  # only clients that send the same model tie this often, and then any choice serves
SAYS_WEIGHTED = "the chosen clients were weighted by examples; the definition is a plain mean"
SAYS_COUNTERS = "integer buffers, such as BatchNorm's batch counter, were counted in the distances"


def squared_distances(round: Round, names: Sequence[str]) -> np.ndarray:
    """Between every two replies, over the tensors named. A non-finite reply is infinitely far from all."""
    size = len(round.replies)
    distances = np.zeros((size, size))
    for name in names:
        rows = round.stack(name).reshape(size, -1)
        for client in range(size - 1):
            gaps = rows[client + 1 :] - rows[client]
            distances[client, client + 1 :] += np.einsum("ij,ij->i", gaps, gaps)
    distances[np.isnan(distances)] = np.inf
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


def require_few_faults(round: Round, num_byzantine: int) -> None:
    """The rules promise nothing beyond f faulty replies."""
    faulty = sum(not is_finite(reply.arrays) for reply in round.replies)
    if faulty > num_byzantine:
        raise UndefinedError(f"{faulty} replies are not finite, and the rule withstands {num_byzantine}")


def require_in_range(round: Round, score: float) -> None:
    """A choice cannot be judged if its score overflows the model's type."""
    precision = coarsest(round)
    if not score < precision.largest:
        raise UndefinedError(f"the distances between the replies overflow {precision.name}")


def tie_tolerances(round: Round) -> Iterator[tuple[float, str | None]]:
    """How close two scores must be to tie. A 16-bit type blurs so much that such a tie leaves a doubt."""
    precision = coarsest(round)
    if precision.epsilon <= FLOAT32.epsilon:
        yield norm_tolerance(round), None
    else:
        yield norm_tolerance(round, FLOAT32), None
        yield norm_tolerance(round), f"another reply scores better, though by less than {precision.name} can tell"


def best_scored(
    round: Round, names: Sequence[str], num_byzantine: int, count: int
) -> Iterator[tuple[list[int], str | None]]:
    """The places of the `count` replies with Krum's best scores, in each way that ties allow, and any doubt."""
    scores = krum_scores(squared_distances(round, names), range(len(round.replies)), num_byzantine)
    ranked = np.argsort(scores, kind="stable").tolist()
    last = scores[ranked[count - 1]]
    require_in_range(round, last)
    for tolerance, doubt in tie_tolerances(round):
        tied = [place for place in ranked if abs(scores[place] - last) <= 2 * tolerance * last]
        sure = [place for place in ranked[:count] if place not in tied]
        for rest in itertools.islice(itertools.combinations(tied, count - len(sure)), MAX_TIES):
            yield [*sure, *rest], doubt
