"""SecAgg+ (Bell et al. 2020), with Flower's quantisation."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from fltest._base.arrays import Weights, flatten, is_finite
from fltest._base.causes import LOST_PRIVACY, WRONG_MODEL, Cause
from fltest._base.model import Count, Positive
from fltest._base.rounds import Round
from fltest.strategies._bounds import SIGMAS, Expectation, UndefinedError, size_of, sum_bound
from fltest.strategies._definition import Mistake, Strategy
from fltest.strategies._precision import FLOAT32, precision_of

MODULUS = 2**32
FEWEST_ELEMENTS = 20  # in which a correlation can be told from chance

SCALAR_NOT_RESCALED = Cause(
    "scalar_not_rescaled",
    "Under secure aggregation, a tensor that is a single number was not turned back from its quantised form.",
    WRONG_MODEL,
    "Give the tensor the shape (1,), or rescale it without `*=`.",
)
REPLY_NOT_MASKED = Cause(
    "reply_not_masked",
    "What the server got under secure aggregation shows a client's own update.",
    LOST_PRIVACY,
    "Add the masks on the client, before the reply leaves it.",
)


def _odd(count: int) -> int:
    if count < 3 or count % 2 == 0:
        raise ValueError("a client shares with itself and as many on either side, so give an odd number of 3 or more")
    return count


class SecureAggregation(Strategy):
    """FedAvg, summed under masks: each model is scaled by its count ÷ `max_weight`, cut to ±R, and quantised."""

    is_random_on_clients = True
    differs_from_fedavg = False

    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    num_shares: Annotated[Count, AfterValidator(_odd)] | None = None
    max_weight: Positive = 1000.0
    clipping_range: Positive = 8.0
    quantization_range: Annotated[Count, Field(ge=2**10, le=2**30)] = 2**22

    def too_few(self, num_clients: int) -> str | None:
        return "it needs num_clients of 2 or more" if num_clients < 2 else None

    def shares(self, num_drawn: int) -> int:
        """Into how many parts a client splits its secrets."""
        return min(self.num_shares or num_drawn, num_drawn)

    def _needed(self, num_drawn: int) -> int:
        return max(2, round(self.threshold * self.shares(num_drawn)))

    def must_skip(self, num_replies: int, num_drawn: int) -> bool:
        return num_replies < self._needed(num_drawn)

    def may_skip(self, num_replies: int, num_drawn: int) -> bool:
        return self.shares(num_drawn) - (num_drawn - num_replies) < self._needed(num_drawn)  # all may be neighbours

    def _scaled(self, round: Round, name: str) -> np.ndarray:
        stack = round.stack(name)
        return np.einsum("i,i...->i...", round.weights / self.max_weight, stack)

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        limit, total = self.clipping_range, round.weights.sum() / self.max_weight
        return {
            name: np.clip(self._scaled(round, name), -limit, limit).sum(axis=0) / total for name in round.model
        }, None

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        count, total, levels = len(round.replies), round.weights.sum() / self.max_weight, self.quantization_range
        if max(count, total) * levels >= MODULUS:
            raise UndefinedError("the sum overflows the modulus; raise max_weight, or lower quantization_range")
        if not all(is_finite(reply.arrays) for reply in round.replies):
            raise UndefinedError("a value that is not finite cannot be quantised")
        (value, _), bound = self.aggregate(round, None, None), {}
        # Each value is off by a step and by float32's rounding of its place in the range, and each count by a level.
        step = 2 * self.clipping_range * (1 / levels + FLOAT32.epsilon)
        for name in round.model:
            sizes = np.minimum(np.abs(self._scaled(round, name)), self.clipping_range)
            rounding = sum_bound(
                count, sizes.sum(axis=0) / total + size_of(round.model[name]), precision_of(round, name)
            )
            uncut = np.where(sizes < self.clipping_range, np.abs(round.stack(name)), 0).sum(axis=0)
            bound[name] = rounding + (count * step + (uncut + count * np.abs(value[name])) / levels) / total
        floats = round.layout.floats
        move = np.abs(flatten(value, floats) - flatten(round.model, floats))
        is_coarse = move.any() and not np.any(move > 2 * flatten(bound, floats))
        doubt = (
            "the quantisation is as coarse as the updates; lower max_weight or clipping_range" if is_coarse else None
        )
        yield Expectation(value=value, bound=bound, shares=round.shares, doubt=doubt)

    def mistakes(self, round: Round, expected: Expectation) -> Iterator[Mistake]:
        total, offset = round.weights.sum() / self.max_weight, (len(round.replies) - 1) * self.clipping_range
        raw = {name: value * total + offset for name, value in expected.value.items() if not np.ndim(value)}
        bound = {
            name: one * (total + 1) + offset * FLOAT32.epsilon if name in raw else one
            for name, one in expected.bound.items()
        }
        message = "a 0-d tensor was left as the quantised sum, with the range's offset in it and undivided"
        for value in (expected.value | raw, raw):
            yield Mistake(SCALAR_NOT_RESCALED, message, value, bound)

    def leaks(self, round: Round) -> Iterator[tuple[Cause, str]]:
        floats = round.layout.floats
        before = flatten(round.model, floats)
        for reply in round.replies:
            if reply.seen is None:
                continue
            seen, sent = flatten(reply.seen, floats), flatten(reply.arrays, floats)
            for what, secret in (("model", sent), ("update", sent - before)):
                if correlation := _correlation_beyond_chance(seen, secret):
                    yield (
                        REPLY_NOT_MASKED,
                        f"what the server got has correlation {correlation:.2f} with client {reply.client}'s {what}",
                    )
                    return

    def warning(self, round: Round) -> str | None:
        if cut := [name for name in round.model if (np.abs(self._scaled(round, name)) > self.clipping_range).any()]:
            return f"{cut[0]} was cut to clipping_range, so the result is not the mean; raise that, or max_weight"
        if any(reply.seen is None for reply in round.replies):
            return "no masked reply was recorded, so only the mean is checked"
        return None


def _correlation_beyond_chance(seen: np.ndarray, secret: np.ndarray) -> float:
    """0 if Fisher's z explains it."""
    usable = np.isfinite(secret)
    if usable.sum() < FEWEST_ELEMENTS:
        return 0.0
    correlation = float(np.corrcoef(seen[usable], secret[usable])[0, 1])
    return correlation if abs(correlation) > math.tanh(SIGMAS / math.sqrt(usable.sum() - 3)) else 0.0
