"""Sampling: whom the framework's sampler chose."""

import math
from collections import Counter
from collections.abc import Iterator

from fltest._base.rounds import ClientId, Round
from fltest.records.findings import Finding
from fltest.trace.format import Header

LOG_OF_CHANCE = math.log(1e-9)  # a fair sampler is blamed at most this often in a round


class SamplingCheck:
    """Remembers who has never been chosen."""

    def __init__(self, header: Header) -> None:
        self._total, self._wanted = len(header.clients or ()), header.clients_per_round or 0
        self._unseen: set[ClientId] = set(header.clients or ())
        self._rounds = 0
        self._has_starved = False

    def check(self, round: Round) -> Iterator[Finding]:
        """The size of the round's draw, any client that it has twice, and those that too many draws have left out."""
        if round.sampled is None or not 0 < self._wanted < self._total:
            return

        def finding(cause: str, message: str) -> Finding:
            return Finding(round=round.number, stage="participation", cause=cause, message=message)

        self._rounds += 1
        self._unseen -= set(round.sampled)
        if twice := [client for client, count in Counter(round.sampled).items() if count > 1]:
            yield finding("client_drawn_twice", f"the sampler chose client {twice[0]} more than once")
        elif len(round.sampled) != self._wanted:
            yield finding("wrong_sample_size", f"the sampler chose {len(round.sampled)} clients, not {self._wanted}")
        elif not self._has_starved and self._log_chance(len(self._unseen), self._rounds) < LOG_OF_CHANCE:
            self._has_starved = True
            yield finding(
                "client_starved",
                f"in {self._rounds} rounds the sampler never chose {len(self._unseen)} of {self._total} clients, "
                f"such as {min(self._unseen, key=str)}; a fair one does that less than once in 10⁹ runs",
            )

    def notes(self) -> list[str]:
        """What so few rounds cannot show."""
        if not self._rounds or not self._unseen or self._has_starved:
            return []
        return [
            f"{len(self._unseen)} of {self._total} clients were never chosen, which chance explains in so few rounds"
        ]

    def _log_chance(self, unseen: int, rounds: int) -> float:
        """An upper bound, over every set of that size, for fair draws to leave so many out."""
        total, wanted = self._total, self._wanted
        if total - unseen < wanted:
            return 0.0
        return _log_choose(total, unseen) + rounds * (_log_choose(total - unseen, wanted) - _log_choose(total, wanted))


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
