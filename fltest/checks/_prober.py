"""Calling a real client again with one thing changed, and telling an effect from the client's own noise."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, float_names, is_finite, layout_problem, map_floats, update_norm
from fltest._base.causes import Cause
from fltest.checks._replay import Answer, Clients, Numbers, ReplayError
from fltest.records.findings import Finding, Verdict
from fltest.trace.trace import Call


def distance(first: Weights, second: Weights) -> float:
    """Return the distance between the floating-point tensors of two models. It is infinite if their tensors differ."""
    return math.inf if layout_problem(first, second) else update_norm(first, second, float_names(first))


def shifted(model: Weights, size: float, seed: int = 0) -> Weights:
    """Return the model with each tensor moved by about this share of its values. A variance stays positive."""
    rng = np.random.default_rng(seed)

    def shift(name: str, array: np.ndarray) -> np.ndarray:
        finite, step = np.abs(array[np.isfinite(array)], dtype=np.float64), rng.normal(size=array.shape)
        return array + size * (finite.mean() if finite.any() else 0.1) * (np.abs(step) if (array > 0).all() else step)

    return map_floats(model, shift)


def all_nan(model: Weights) -> Weights:
    """Return a model that spoils whatever is computed from it."""
    return map_floats(model, lambda name, array: np.full_like(array, np.nan))


def count_non_finite(answer: Answer) -> int:
    """Count the values that are not finite among an answer's arrays and metrics."""
    arrays = 0 if is_finite(answer.arrays) else sum(int((~np.isfinite(one)).sum()) for one in answer.arrays.values())
    return arrays + sum(not math.isfinite(value) for value in answer.metrics.values())


def failure(call: Call, cause: Cause, message: str) -> Verdict:
    """Return the verdict on something that is wrong inside the client that answered this call."""
    place = call.entry.place or f"client {call.client}"
    return Verdict.fails(
        Finding(
            round=call.round,
            stage="client",
            cause=cause,
            message=f"{place}: {message}",
            client=call.client,
            place=call.entry.place,
        )
    )


class Prober:
    """Repeats one recorded call. `baseline` is the client's answer when nothing is changed."""

    def __init__(self, clients: Clients, call: Call) -> None:
        self.clients, self.call = clients, call
        self.settings = clients.settings(call)
        self._has_sent_nan = False
        self.baseline = self.replay()

    def replay(self, model: Weights | None = None, settings: Numbers | None = None) -> Answer:
        """Make the call again, with its own seed."""
        return self.clients.replay(self.call, model or self.call.received, settings or {}, self.call)

    @cached_property
    def repeat(self) -> Answer:
        """A second unchanged answer. The recorded one serves if it is the same."""
        entry = self.call.entry
        recorded = Answer(arrays=self.call.arrays, weight=entry.weight, metrics=entry.metrics)
        is_same = not distance(recorded.arrays, self.baseline.arrays)
        return recorded if is_same and (recorded.arrays or recorded.metrics == self.baseline.metrics) else self.replay()

    @cached_property
    def noise(self) -> float:
        """How far two unchanged replies lie apart. It is 0 unless the client has randomness or memory of its own."""
        return distance(self.repeat.arrays, self.baseline.arrays)

    @cached_property
    def other_model(self) -> Weights:
        """A model near the one that the client received."""
        return shifted(self.call.received, 0.3)

    @cached_property
    def answer_to_other_model(self) -> Answer:
        """The client's answer to `other_model`, which several probes read."""
        return self.replay(self.other_model)

    def differs(self, answer: Answer) -> bool:
        """Whether its arrays are finite, and not the baseline's."""
        return 0 < distance(answer.arrays, self.baseline.arrays) < math.inf

    def replay_with_nan(self, model: Weights | None = None, settings: Numbers | None = None) -> Answer | None:
        """Return the answer to an input with NaN in it, or None if the client refuses it.

        NaN comes through any noise, and may stay in a client's global variables.
        """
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


class Probes:
    """Chooses the call that the probes repeat. `clients` is the reason, if the subject cannot make a call again."""

    def __init__(self, calls: Sequence[Call], clients: Clients | ReplayError) -> None:
        self._calls, self._clients = calls, clients
        self._probers: dict[str, Prober | ReplayError] = {}
        self.failed: set[str] = set()  # the causes that earlier checks have found
        self.used: list[Call] = []  # by the check that is running, so that its verdict can say of whom it speaks

    @property
    def clients(self) -> Clients:
        """The live clients. Raises ReplayError if there are none."""
        if isinstance(self._clients, ReplayError):
            raise self._clients
        return self._clients

    def on(self, kind: str) -> Prober:
        """Return the prober of one `own_train` or `own_evaluate` call. Raises ReplayError if none can be repeated."""
        if kind not in self._probers:
            calls = [call for call in self._calls if call.entry.kind == kind]
            self._probers[kind] = _choose(
                self.clients, calls if kind == "own_evaluate" else [one for one in calls if float_names(one.arrays)]
            )
        if isinstance(prober := self._probers[kind], ReplayError):
            raise prober
        self.used.append(prober.call)
        return prober


def _choose(clients: Clients, calls: Sequence[Call]) -> Prober | ReplayError:
    """Take a light client of the second round, where state and a trained model show; else one of the first."""
    problem = "no client replied with floating-point arrays"
    for round in sorted({call.round for call in calls}, reverse=True):
        own = sorted((call for call in calls if call.round == round), key=lambda call: call.entry.weight or math.inf)
        moving = [call for call in own if distance(call.arrays, call.received)] or own
        try:
            prober = Prober(clients, moving[(len(moving) - 1) // 2])
            arrays = prober.baseline.arrays
            if math.isfinite(prober.noise) and not any(np.isnan(arrays[name]).any() for name in float_names(arrays)):
                return prober
            problem = "the client's replies are not finite, or change their shapes"
        except ReplayError as error:
            problem = f"a recorded call could not be made again: {error}"
    return ReplayError(problem)
