"""Why an aggregate is not the formula's. Each explanation is tested against the arrays before it is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, conform, flatten
from fltest._base.rounds import Round
from fltest.audit.gaps import NOISE_DEVIATION, NOISE_MEAN, Gap, noise_gaps, residual, tensor_gap
from fltest.audit.weighting import Fit, explain_shares, fit_shares
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.strategies._bounds import Expectation
from fltest.strategies._definition import Mistake

Explanations = Iterator[tuple[str, str]]  # a cause and a sentence


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """A round whose result is not what its strategy expects."""

    strategy: Strategy
    round: Round
    expected: Expectation
    failing: list[Gap]  # worst first

    @property
    def found(self) -> Weights:
        """The round's result."""
        return self.round.result

    def mistakes(self) -> Iterator[Mistake]:
        """The strategy's own likely mistakes, and then what any transport may do."""
        round = self.round
        yield from self.strategy.mistakes(round, self.expected)
        if not self.strategy.has_state:
            replies = [replace(reply, arrays=_through_float16(reply.arrays)) for reply in round.replies]
            value, _ = self.strategy.aggregate(replace(round, replies=replies), None, np.random.default_rng(0))
            yield Mistake("float16_up", "the clients' models were rounded to float16 before aggregation", value)

    @property
    def names(self) -> list[str]:
        """The tensors that are off, worst first."""
        return [gap.tensor for gap in self.failing]

    @cached_property
    def fit(self) -> Fit | None:
        """The client weights that reproduce the result, if the rule has any."""
        return None if self.expected.shares is None else fit_shares(self.round, self.expected)

    def matches(self, name: str, value: np.ndarray, bound: np.ndarray | None = None) -> bool:
        """Whether one tensor of the result is this value, to rounding."""
        found = self.found[name]
        bound = self.expected.bound[name] if bound is None else bound
        return found.shape == np.shape(value) and tensor_gap(name, found, value, bound, whole=False).ratio <= 2


def _through_float16(weights: Weights) -> Weights:
    return conform({name: array.astype(np.float16) for name, array in weights.items()}, weights)


def diagnose(case: Mismatch) -> Finding:
    """The first explanation that fits, with the numbers of the worst tensor."""
    explainers = (_noise, _untouched, _swapped, _mistake, _buffers, _rounded, _clip_norm, _weights, _scaled)
    explanations = (explanation for explain in explainers for explanation in explain(case))
    unexplained = f"{len(case.failing)} of {len(case.found)} tensors are off, and no known explanation fits"
    cause, message = next(explanations, ("unexplained", unexplained))
    # A counter that is off dwarfs every other gap, and is seldom what the explanation is about.
    buffers = set(case.found) - set(case.round.layout.trainable)
    worst = next((gap for gap in case.failing if gap.tensor not in buffers), case.failing[0])
    finding = Finding(
        round=case.round.number,
        stage="aggregation",
        cause=cause,
        message=message,
        tensor=worst.tensor,
        error=worst.error,
        bound=worst.bound,
    )
    if (
        case.fit
        and case.expected.shares is not None
        and not np.allclose(case.fit.shares, case.expected.shares, atol=1e-5)
    ):
        finding.clients = [reply.client for reply in case.round.replies]
        finding.expected_weights = case.expected.shares.tolist()
        finding.found_weights = (np.round(case.fit.shares, 6) + 0.0).tolist()
    return finding


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _noise(case: Mismatch) -> Explanations:
    if NOISE_DEVIATION not in case.names and NOISE_MEAN not in case.names:
        return
    floats = case.round.layout.floats
    rest = residual(case.found, case.expected, floats)
    # The right noise around a wrong mean also leaves too large a residual.
    for mistake in case.mistakes():
        other = replace(case.expected, value=mistake.value)
        is_closer = np.linalg.norm(residual(case.found, other, floats)) < np.linalg.norm(rest)
        if is_closer and all(gap.ratio <= 1 for gap in noise_gaps(case.found, other, floats)):
            yield mistake.cause, mistake.message
    numbers = f"a residual of mean {rest.mean():.2g} and deviation {math.sqrt(np.mean(rest**2)):.4g}"
    defined = f"the defined noise has 0 and {case.expected.noise:.4g}"
    yield "wrong_noise", f"beyond the clipped mean lies {numbers}; {defined}"


def _untouched(case: Mismatch) -> Explanations:
    names, round = case.names, case.round
    if all(name not in round.layout.floats and not case.found[name].any() for name in names):
        yield "integer_buffer_zeroed", f"an integer buffer came back as zero: {_listed(names)}"
    if _equal(case.found, round.model, names):
        if _equal(case.found, round.model, list(case.found)):
            yield "model_unchanged", "the global model was not updated"
        elif not set(names) & set(round.layout.trainable):
            yield "buffers_left_out", f"buffers were left out of the aggregation: {_listed(names)}"
        yield "tensor_not_aggregated", f"not aggregated, and left as it was: {_listed(names)}"
    for reply in round.replies:
        # A whole model from one client is a matter of weights or of selection, which come later.
        if _equal(case.found, reply.arrays, names) and not _equal(case.found, reply.arrays, list(case.found)):
            yield "tensor_not_aggregated", f"not aggregated, and taken from client {reply.client}: {_listed(names)}"


def _equal(first: Weights, second: Weights, names: list[str]) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in names)


def _swapped(case: Mismatch) -> Explanations:
    if len(case.names) == 2:
        value, bound = case.expected.value, case.expected.bound
        first, second = sorted(case.names)
        if case.matches(first, value[second], bound[second]) and case.matches(second, value[first], bound[first]):
            yield "tensors_swapped", f"{first} and {second} were swapped"


def _mistake(case: Mismatch) -> Explanations:
    stepped = [name for name in case.round.layout.trainable if name in case.round.layout.floats]
    if set(stepped) & set(case.names):
        for mistake in case.mistakes():
            bound = mistake.bound or case.expected.bound
            if all(case.matches(name, mistake.value[name], bound[name]) for name in stepped):
                yield mistake.cause, mistake.message


def _buffers(case: Mismatch) -> Explanations:
    if not set(case.names) & set(case.round.layout.trainable):
        kind = "buffers" if set(case.names) & set(case.round.layout.floats) else "integer buffers"
        yield ("buffers_differ", f"the parameters follow the definition and {kind} do not: {_listed(case.names)}")


def _rounded(case: Mismatch) -> Explanations:
    found, value = (flatten(weights, case.names) for weights in (case.found, case.expected.value))
    if np.array_equal(found, found.astype(np.float16)) and np.allclose(found, value, rtol=2e-3, atol=1e-6):
        yield "float16_aggregate", "the aggregate was rounded to float16"


def _clip_norm(case: Mismatch) -> Explanations:
    facts = case.expected.facts
    if "clip_norm" not in facts or not case.fit:
        return
    kept = case.fit.shares / case.round.shares
    used = float(np.max(kept * facts["norms"]))
    if not np.allclose(kept, np.minimum(1, used / facts["norms"]), atol=1e-3):
        return
    wanted, before = facts["clip_norm"], facts["previous_clip_norm"]
    if np.allclose(kept, 1, atol=1e-4):
        yield "not_clipped", f"no update was clipped; the definition clips them to norm {wanted:.4g}"
    elif (used - before) * (wanted - before) < 0:
        message = f"the clipping norm moved the wrong way: from {before:.4g} to {used:.4g}, not to {wanted:.4g}"
        yield "clip_norm_wrong_way", message
    yield "wrong_clip_norm", f"updates were clipped to norm {used:.4g}, not {wanted:.4g}"


def _weights(case: Mismatch) -> Explanations:
    if not case.fit or case.expected.shares is None or case.strategy.clips:
        return
    if explanation := explain_shares(case.fit, case.expected.shares, case.round):
        yield explanation


def _scaled(case: Mismatch) -> Explanations:
    before, found, value = (
        flatten(weights, case.round.layout.trainable) for weights in (case.round.model, case.found, case.expected.value)
    )
    wanted, taken = value - before, found - before
    factor = float(wanted @ taken / (wanted @ wanted)) if wanted.any() else 1.0
    if abs(factor - 1) > 1e-3 and np.linalg.norm(taken - factor * wanted) < 1e-3 * np.linalg.norm(taken):
        yield "step_scaled", f"the whole step is {factor:.4g} times the definition's"
