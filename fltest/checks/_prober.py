"""Calling a real client again with one thing changed, and telling an effect from the client's own noise."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, digest, float_names, is_finite, layout_problem, map_floats, update_norm
from fltest._base.causes import Cause
from fltest._base.mapped import spilled
from fltest.checks._observation import FIRST_STEPS
from fltest.checks._pairing import Pairing
from fltest.checks._replay import Answer, Change, Clients, Numbers, ReplayError
from fltest.checks._settings import kind_of
from fltest.records.findings import Finding, Verdict
from fltest.trace.format import MODEL
from fltest.trace.trace import Call

LONGEST_SHIFT = 2**17 - 1  # elements, after which a shift repeats; it is a prime, so that rows get different ones
MOST_CLIENTS = 16  # of a round; each costs one more call


def distance(first: Weights, second: Weights) -> float:
    """Return the distance between the floating-point tensors of two models. It is infinite if their tensors differ.

    Models without such tensors, such as trees in bytes, are 0 or 1 apart.
    """
    if not float_names(first) and not float_names(second):
        return float(digest(first) != digest(second))
    return math.inf if layout_problem(first, second) else update_norm(first, second, float_names(first))


def shifted(model: Weights, size: float, seed: int = 0) -> Weights:
    """Return the model with each tensor moved by about this share of its values. A variance stays positive."""
    rng = np.random.default_rng(seed)

    def shift(name: str, array: np.ndarray) -> np.ndarray:
        head = array.reshape(-1)[:LONGEST_SHIFT]
        finite, step = np.abs(head[np.isfinite(head)], dtype=np.float64), rng.normal(size=head.shape)
        step = size * (finite.mean() if finite.any() else 0.1) * (np.abs(step) if (array > 0).all() else step)
        if array.size > LONGEST_SHIFT:
            step = np.resize(step.astype(array.dtype), array.size)
        return array + step.reshape(array.shape)

    return spilled(map_floats(model, shift))


def all_nan(model: Weights) -> Weights:
    """Return a model that spoils whatever is computed from it."""
    return map_floats(model, lambda name, array: np.full_like(array, np.nan))


def count_non_finite(answer: Answer) -> int:
    """Count the values that are not finite among an answer's arrays and metrics."""
    records = [one for one in (answer.arrays, *answer.others.values()) if not is_finite(one)]
    arrays = sum(int((~np.isfinite(one)).sum()) for record in records for one in record.values())
    return arrays + sum(not math.isfinite(value) for value in answer.metrics.values())


def steady_parts(first: Answer, again: Answer) -> dict[str, object]:
    """Return the parts in which two unchanged answers agree. Others, such as a duration, show nothing."""
    repeated = again.parts()
    return {name: mark for name, mark in first.parts().items() if repeated.get(name) == mark}


def _has_moved(first: Answer, again: Answer, answer: Answer, change: Change, *, anywhere: bool) -> bool:
    """Whether `answer` differs from two unchanged ones: in the model if they hold one, unless `anywhere`."""
    if first.arrays and not anywhere:
        first, again, answer = (Answer(arrays=one.arrays, weight=None, metrics={}) for one in (first, again, answer))
    # A metric that only repeats the setting is no effect of it.
    echoes = {
        f"metric {name}": repr(first.metrics.get(name))
        for name, one in answer.metrics.items()
        if one in change.settings.values()
    }
    parts = answer.parts() | echoes
    is_changed = any(parts.get(name) != mark for name, mark in steady_parts(first, again).items())
    return is_changed or count_non_finite(answer) > count_non_finite(first)


def any_effect(effects: Iterable[bool | None]) -> bool | None:
    """Return True at the first effect, False if there is none, and None if that is not known."""
    seen = set()
    for effect in effects:
        if effect:
            return True
        seen.add(effect)
    return False if seen == {False} else None


def failure(call: Call, cause: Cause, message: str, place: str | None = None) -> Verdict:
    """Return the verdict on something that is wrong inside the client that answered this call, at a place if known."""
    place = place or call.entry.place
    return Verdict.fails(
        Finding(
            round=call.round,
            stage="client",
            cause=cause,
            message=f"{place or f'client {call.client}'}: {message}",
            client=call.client,
            action=call.entry.action or None,
            place=place,
        )
    )


def listed(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def peers_of(own: Call, calls: Sequence[Call]) -> list[Call]:
    """Return the calls of the same function that sent the same kind of thing."""
    function = own.entry.kind, own.entry.action, bool(own.arrays)
    return [call for call in calls if (call.entry.kind, call.entry.action, bool(call.arrays)) == function]


def others_in_round(own: Call, calls: Sequence[Call]) -> list[Call]:
    """Return the other clients' calls of that round. A twin is likeliest among those of one weight, so they lead."""
    by_client = {call.client: call for call in peers_of(own, calls) if call.round == own.round}
    weights = Counter(call.entry.weight for call in by_client.values())
    others = [call for call in by_client.values() if call.client != own.client]
    return sorted(others, key=lambda call: (weights[call.entry.weight] == 1, call.entry.weight or 0))[
        : MOST_CLIENTS - 1
    ]


def call_before(own: Call, calls: Sequence[Call]) -> Call | None:
    """Return the same client's call of an earlier round, if there is one."""
    return next((one for one in peers_of(own, calls) if one.client == own.client and one.round < own.round), None)


class Prober:
    """Repeats one recorded call. `baseline` is the client's answer when nothing is changed."""

    def __init__(self, clients: Clients, call: Call, calls: Sequence[Call] = ()) -> None:
        self.clients, self.call, self.calls = clients, call, calls
        # The last call of each of this client's functions, in which a change may show later.
        own = (one for one in calls if one.client == call.client and one.entry.kind.startswith("own_"))
        self._followers = list({(one.entry.kind, one.entry.action): one for one in own}.values())
        self._unchanged: dict[object, tuple[Answer, Answer]] = {}
        self._has_sent_nan = False
        self.baseline = self.replay()
        self.settings = clients.settings(call)

    def replay(self, model: Weights | None = None, settings: Numbers | None = None) -> Answer:
        """Make the call again, with its own seed."""
        return self.clients.replay(self.call, Change(records={MODEL: model} if model else {}, settings=settings or {}))

    @cached_property
    def repeat(self) -> Answer:
        """A second unchanged answer. The recorded one serves if it is the same."""
        entry, others = self.call.entry, {name: one for name, one in self.call.sent.items() if name != MODEL}
        recorded = Answer(arrays=self.call.arrays, others=others, weight=entry.weight, metrics=entry.metrics)
        if recorded.arrays:
            return self.replay() if distance(recorded.arrays, self.baseline.arrays) else recorded
        return recorded if recorded.parts() == self.baseline.parts() else self.replay()

    @cached_property
    def pairing(self) -> Pairing:
        """Which of the client's own tensors each array of the messages stands for."""
        return Pairing(self.baseline.observation.tensors, self.call.received, self.baseline.arrays)

    def moves_early(self, change: Change) -> bool:
        """Whether a change shows in the first steps of a tensor that is sent. That spares the rest of the call."""
        sent, steps = self.pairing.sent_as_trained, self.baseline.observation.steps
        if self.noise or not any(len(steps.get(tensor.module, ())) == FIRST_STEPS for tensor in sent):
            return False
        found = self.clients.replay(self.call, replace(change, stop="steps")).observation.steps
        return any(
            not np.array_equal(step.after[tensor.name], other.after.get(tensor.name, step.after[tensor.name]))
            for tensor in sent
            for step, other in zip(steps[tensor.module], found.get(tensor.module, ()), strict=False)
            if tensor.name in step.after
        )

    def moves(self, change: Change, *, anywhere: bool = False, under: Change | None = None) -> bool:
        """Whether a change shows in the reply. `under` is a change that the calls on both sides get.

        Raises ReplayError if the client refuses it.
        """
        if under is None:
            return self.moves_early(change) or _has_moved(
                self.baseline, self.repeat, self.clients.replay(self.call, change), change, anywhere=anywhere
            )
        both = replace(under, records=change.records, settings=under.settings | change.settings)
        unchanged = self._twice((str(under.settings), under.is_afresh), self.call, under)
        return _has_moved(*unchanged, self.clients.replay(self.call, both), change, anywhere=anywhere)

    def _twice(self, key: object, call: Call, change: Change) -> tuple[Answer, Answer]:
        if key not in self._unchanged:
            self._unchanged[key] = self.clients.replay(call, change), self.clients.replay(call, change)
        return self._unchanged[key]

    def moves_later(self, change: Change) -> bool:
        """Whether a change shows in the client's next reply, of any kind, through what the client keeps."""
        return any(
            _has_moved(
                *self._twice(call, call, Change(before=(self.call, Change()))),
                self.clients.replay(call, Change(before=(self.call, change))),
                change,
                anywhere=False,
            )
            for call in self._followers
        )

    @property
    def briefly(self) -> Numbers:
        """The settings under which a whole call has one epoch, as far as there are such."""
        counts = (name for name, setting in self.settings.items() if kind_of(name) == "epochs" and setting.value > 1)
        return {name: type(self.settings[name].value)(1) for name in counts}

    def expect_nan(self) -> None:
        """Call this before sending NaN, which comes through any noise, and may stay in a client's global variables."""
        if self._has_sent_nan and count_non_finite(self.replay()) > count_non_finite(self.baseline):
            raise ReplayError("an earlier probe left NaN in the client's memory")
        self._has_sent_nan = True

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
        """Return the answer to an input with NaN in it, or None if the client refuses it."""
        self.expect_nan()
        with suppress(ReplayError):
            return self.replay(model, settings)
        return None

    def nan_reaches_reply(self, model: Weights | None = None, settings: Numbers | None = None) -> bool:
        """Whether a NaN given to the client spoils its arrays, or stops it."""
        answer = self.replay_with_nan(model, settings)
        return answer is None or distance(answer.arrays, self.baseline.arrays) == math.inf
