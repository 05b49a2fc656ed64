"""Does the new global model have the model's tensors? If not, nothing else of its round can be judged."""

from collections.abc import Iterator

from fltest._base.rounds import Round
from fltest.checks._check import RoundCheck
from fltest.diagnosis.failures import wrong_layout
from fltest.records.findings import Finding
from fltest.strategies._bounds import UndefinedError


class ResultLayout(RoundCheck):
    """A server with an algorithm of its own may change the model's shape. The laws judge that."""

    order, stage = 50, "aggregation"

    def look_at(self, round: Round) -> Iterator[Finding]:
        if finding := wrong_layout(round, self.rounds.initial):
            yield from [finding] if self.rounds.has_claim else []
            raise UndefinedError("its result has other tensors than the model")
