"""A user's own definition: a class with the paper's formula. Its bound is derived by running it on perturbed inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fltest._base import usercode
from fltest._base.arrays import Weights, layout_problem, update_norm
from fltest._base.errors import FLTestError
from fltest._base.rounds import Round
from fltest.strategies._bounds import Expectation, mean_bound, sum_bound
from fltest.strategies._definition import Strategy
from fltest.strategies._precision import precision_of

PERTURBATIONS = 4  # each is run with both signs, so that a sign or a tie that may flip does flip
MARGIN = 4  # over the largest change that they cause


class Formula(Strategy):
    """`reference` names a class with `aggregate(model, replies, weights)`. It is loaded only when it is needed."""

    has_state = True

    reference: str
    base_dir: str
    arguments: dict[str, Any]

    def _instance(self) -> Any:
        try:
            return usercode.load(self.reference, self.base_dir)(**self.arguments)
        except Exception as error:  # the user's code
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> FLTestError:
        files = [usercode.locate(self.reference, self.base_dir)]
        return FLTestError(f"the formula {self.reference}: {usercode.describe(error, files)}")

    def _apply(self, instance: Any, model: Weights, replies: list[Weights], weights: np.ndarray) -> Weights:
        try:
            aggregate = getattr(instance, "aggregate", None)
            returned = usercode.expecting(aggregate, "aggregate", "model", "replies", "weights")(
                model, replies, weights
            )
            if not isinstance(returned, Mapping):
                raise FLTestError(f"aggregate must return a dict of arrays by name, not {type(returned).__name__}")
            value = {name: np.array(array, np.float64) for name, array in returned.items()}
            if problem := layout_problem(value, replies[0]):
                raise FLTestError(f"in what aggregate returns, {problem[1]}")
        except Exception as error:  # the user's code
            raise self._failure(error) from None
        return value

    def aggregate(self, round: Round, state: Any, rng: Any) -> tuple[Weights, Any]:
        instance = self._instance() if state is None else state
        return self._apply(instance, *_perturbed(round, 0, 0), round.weights), instance

    def expectations(self, round: Round, state: Any) -> Iterator[Expectation]:
        """Each perturbation has an instance of its own, so that errors in the formula's state are carried on."""
        exact, *others = instances = state or [self._instance() for _ in range(1 + 2 * PERTURBATIONS)]
        value, _ = self.aggregate(round, exact, None)
        spread = {name: np.zeros_like(array) for name, array in value.items()}
        for place, instance in enumerate(others):
            moved = self._apply(instance, *_perturbed(round, place // 2, (-1) ** place), round.weights)
            spread = {name: np.maximum(spread[name], np.abs(moved[name] - value[name])) for name in value}
        count, floats = len(round.replies), round.layout.floats
        floor = mean_bound(round, np.full(count, 1 / count))
        bound = {
            name: floor[name] + MARGIN * spread[name] + sum_bound(count, np.abs(value[name]), precision_of(round, name))
            for name in value
        }
        step = update_norm(value, round.model, floats)
        width = update_norm(spread, {name: np.zeros_like(array) for name, array in spread.items()}, floats)
        doubt = "the formula is random or unstable: rounding alone moves its result by a large part of its step"
        yield Expectation(value=value, bound=bound, state=instances, doubt=doubt if MARGIN * width > step > 0 else None)


def _perturbed(round: Round, number: int, sign: int) -> tuple[Weights, list[Weights]]:
    """The inputs in float64, off by a sum's rounding. Number 0 moves all updates one way, and the others at random."""
    rng = np.random.default_rng([round.number, number])

    def moved(weights: Weights, direction: int) -> Weights:
        result = {name: np.array(array, np.float64) for name, array in weights.items()}
        for name in round.layout.floats if sign else ():
            signs = rng.choice([-1, 1], result[name].shape) if number else direction
            size = (len(round.replies) + 3) * precision_of(round, name).epsilon / 2 * np.abs(result[name])
            result[name] += sign * signs * size
        return result

    return moved(round.model, -1), [moved(reply.arrays, 1) for reply in round.replies]
