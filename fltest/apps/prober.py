"""Calling a real client again with one thing changed, and telling an effect from the client's own noise."""

import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, float_names, is_finite, layout_problem, map_floats, update_norm
from fltest.apps.calls import Answer, Call, Clients, Numbers, ReplayError


def distance(first: Weights, second: Weights) -> float:
    """Between the floating-point tensors of two models; infinite if they have other tensors."""
    return math.inf if layout_problem(first, second) else update_norm(first, second, float_names(first))


def shifted(model: Weights, size: float, seed: int = 0) -> Weights:
    """Every tensor moved by about this share of its values. One that is all positive, such as a variance, stays so."""
    rng = np.random.default_rng(seed)

    def shift(name: str, array: np.ndarray) -> np.ndarray:
        finite, step = np.abs(array[np.isfinite(array)], dtype=np.float64), rng.normal(size=array.shape)
        return array + size * (finite.mean() if finite.any() else 0.1) * (np.abs(step) if (array > 0).all() else step)

    return map_floats(model, shift)


def all_nan(model: Weights) -> Weights:
    """A model that spoils whatever is computed from it."""
    return map_floats(model, lambda name, array: np.full_like(array, np.nan))


def count_non_finite(answer: Answer) -> int:
    """Among its arrays and its metrics."""
    arrays = 0 if is_finite(answer.arrays) else sum(int((~np.isfinite(one)).sum()) for one in answer.arrays.values())
    return arrays + sum(not math.isfinite(value) for value in answer.metrics.values())


class Prober:
    """One recorded call. `baseline` is its answer when nothing is changed."""

    def __init__(self, clients: Clients, call: Call) -> None:
        self.clients, self.call, self.place = clients, call, clients.place(call)
        self._has_sent_nan = False
        self.baseline = self.replay()

    def replay(self, model: Weights | None = None, settings: Numbers | None = None) -> Answer:
        """Make the call again, with its own seed."""
        return self.clients.replay(self.call, model or self.call.received, settings or {}, self.call.seed)

    @cached_property
    def repeat(self) -> Answer:
        """A second unchanged answer. The recorded one serves if it is the same."""
        recorded = self.call.answer
        is_same = not distance(recorded.arrays, self.baseline.arrays)
        return recorded if is_same and (recorded.arrays or recorded.metrics == self.baseline.metrics) else self.replay()

    @cached_property
    def noise(self) -> float:
        """How far two unchanged replies lie apart. It is 0 unless the client has randomness or memory of its own."""
        return distance(self.repeat.arrays, self.baseline.arrays)

    @cached_property
    def other_model(self) -> Weights:
        """One near the model received."""
        return shifted(self.call.received, 0.3)

    @cached_property
    def answer_to_other_model(self) -> Answer:
        """Several probes read it."""
        return self.replay(self.other_model)

    def differs(self, answer: Answer) -> bool:
        """Whether its arrays are finite, and not the baseline's."""
        return 0 < distance(answer.arrays, self.baseline.arrays) < math.inf

    def replay_with_nan(self, model: Weights | None = None, settings: Numbers | None = None) -> Answer | None:
        """None if the client refuses it. NaN comes through any noise, and may stay in a client's global variables."""
        if self._has_sent_nan and count_non_finite(self.replay()) > count_non_finite(self.baseline):
            raise ReplayError("an earlier probe left NaN in the client's memory")
        self._has_sent_nan = True
        with suppress(ReplayError):
            return self.replay(model, settings)
        return None

    def nan_reaches_reply(self, model: Weights | None = None, settings: Numbers | None = None) -> bool:
        """Whether a NaN given to the client spoils its arrays, or stops it."""
        answer = self.replay_with_nan(model, settings)
        return answer is None or distance(answer.arrays, self.baseline.arrays) == math.inf
