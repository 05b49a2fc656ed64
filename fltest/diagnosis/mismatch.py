"""A wrong aggregate, with all that its explanations are tested against.

Each part is computed once, when the first explanation asks for it.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, conform, only
from fltest._base.causes import WRONG_BUFFERS, Cause
from fltest.diagnosis.comparison import Comparison
from fltest.diagnosis.lineage import Lineage
from fltest.diagnosis.weighting import Fit, fit_shares
from fltest.strategies import Strategy
from fltest.strategies._bounds import UndefinedError, sum_bound, weighted_mean
from fltest.strategies._definition import Mistake
from fltest.strategies._precision import precision_of

WEIGHTS_ON_MODELS = Cause(
    "weights_on_models",
    "Weights that are meant for the updates, and do not sum to 1, were put on the whole models.",
    "The model shrinks or grows in every round.",
    "Weigh the updates (reply − global model), and add their sum to the global model.",
)
BUFFERS_UNWEIGHTED = Cause(
    "buffers_unweighted",
    "Buffers were averaged with equal weights, and the parameters by examples.",
    WRONG_BUFFERS,
    "Use the same weights for both.",
)
FLOAT16_UP = Cause(
    "float16_up",
    "The clients' models were rounded to float16 on their way to the server.",
    "Updates below float16's precision are lost.",
    "Send the models in their own type.",
)


class Mismatch:
    """A round whose result is not what its strategy expects. `names` are the tensors still to explain."""

    def __init__(self, strategy: Strategy, comparison: Comparison, lineage: Lineage) -> None:
        self.strategy, self.comparison, self.lineage = strategy, comparison, lineage
        self.round, self.expected, self.flat = comparison.round, comparison.expected, comparison.flat
        self.found = comparison.round.result
        self.names = [gap.tensor for gap in comparison.failing]

    @property
    def has_parameters(self) -> bool:
        """Whether anything but buffers is left to explain."""
        return not set(self.names).isdisjoint(self.round.layout.trainable)

    @cached_property
    def mistakes(self) -> list[Mistake]:
        """The strategy's own likely mistakes, and then what any transport may do."""
        round = self.round
        mistakes: list[Mistake] = []
        with suppress(UndefinedError):
            mistakes += self.strategy.mistakes(round, self.expected)
        shares = self.expected.shares
        if shares is not None and not self.strategy.clips and abs(shares.sum() - 1) > 1e-9:
            message = f"weights that are meant for the updates, and sum to {shares.sum():.4g}, were put on the models"
            on_models = weighted_mean(round, shares)
            mistakes.append(Mistake(WEIGHTS_ON_MODELS, message, on_models.value, on_models.bound))
        if others := [name for name in round.model if name not in round.layout.trainable]:
            plain = weighted_mean(round, round.equal_shares)
            message = "buffers were averaged with equal weights, and not by examples like the parameters"
            mistakes.append(Mistake(BUFFERS_UNWEIGHTED, message, only(plain.value, others), plain.bound))
        if not self.strategy.has_state:
            replies = [replace(reply, arrays=_through_float16(reply.arrays)) for reply in round.replies]
            value, _ = self.strategy.aggregate(replace(round, replies=replies), None, np.random.default_rng(0))
            mistakes.append(
                Mistake(FLOAT16_UP, "the clients' models were rounded to float16 before aggregation", value)
            )
        return mistakes

    @cached_property
    def fit(self) -> Fit | None:
        """The client weights that reproduce the result, if the rule has any."""
        return None if self.expected.shares is None else fit_shares(self.comparison)

    def matches(self, name: str, value: np.ndarray, bound: np.ndarray | None = None) -> bool:
        """Whether one tensor of the result is this value, to rounding."""
        bound = self.expected.bound[name] if bound is None else bound
        return self.found[name].shape == np.shape(value) and self.comparison.gap(name, value, bound).ratio <= 2

    def reproduced_by(self, mistake: Mistake) -> list[str]:
        """Return the tensors, of those still to explain, that this mistake gives."""
        bound = mistake.bound or self.expected.bound
        names = [name for name in self.names if name in mistake.value]
        names = [name for name in names if self.matches(name, mistake.value[name], bound[name])]
        # Just beyond the bound, a mistake that changes next to nothing matches as well.
        return names if 2 * self._distance(mistake.value, names) <= self._distance(self.expected.value, names) else []

    def _distance(self, weights: Weights, names: Collection[str]) -> float:
        gaps = (self.comparison.gap(name, weights[name], self.expected.bound[name]) for name in names)
        return max((gap.ratio for gap in gaps), default=0.0)

    def resembles(self, other: Weights, names: Collection[str]) -> bool:
        """Whether these tensors of the result are the other model's, but for the rounding of a mean of its copies."""
        round = self.round
        bounds = {name: sum_bound(len(round.replies), np.abs(other[name]), precision_of(round, name)) for name in names}
        return all(self.comparison.gap(name, other[name], bounds[name]).ratio <= 0.5 for name in names)

    def equals(self, other: Weights, names: Collection[str]) -> bool:
        """Whether these tensors of the result are the other model's, exactly."""
        return np.array_equal(self.flat(self.found, names), self.flat(other, names))


def _through_float16(weights: Weights) -> Weights:
    return conform({name: array.astype(np.float16) for name, array in weights.items()}, weights)
