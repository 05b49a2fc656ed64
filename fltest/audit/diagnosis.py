"""Why an aggregate is not the formula's. Each explanation is tested against the arrays before it is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest.audit.expectation import NOISE_DEVIATION, NOISE_MEAN, Expectation, Gap, noise_gaps, residual, tensor_gap
from fltest.audit.variants import variants
from fltest.audit.weighting import Fit, explain_shares, fit_shares
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.strategies.base import Round

Explanations = Iterator[tuple[str, str]]  # a cause and a sentence


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    number: int
    strategy: Strategy
    round: Round
    batch_size: int
    found: Weights
    expected: Expectation
    failing: list[Gap]  # worst first

    @property
    def names(self) -> list[str]:
        return [gap.tensor for gap in self.failing]

    @cached_property
    def fit(self) -> Fit | None:
        return None if self.expected.shares is None else fit_shares(self.found, self.expected, self.round)

    def matches(self, name: str, value: np.ndarray, bound: np.ndarray | None = None) -> bool:
        found = self.found[name]
        bound = self.expected.bound[name] if bound is None else bound
        return found.shape == np.shape(value) and tensor_gap(name, found, value, bound, whole=False).ratio <= 2


def diagnose(case: Mismatch) -> Finding:
    explainers = (_noise, _untouched, _swapped, _variant, _buffers, _rounded, _clip_norm, _weights, _scaled)
    explanations = (explanation for explain in explainers for explanation in explain(case))
    unexplained = f"{len(case.failing)} of {len(case.found)} tensors are off, and no known explanation fits"
    cause, message = next(explanations, ("unexplained", unexplained))
    # A counter that is off dwarfs every other gap, and is seldom what the explanation is about.
    buffers = set(case.found) - set(case.round.trainable)
    worst = next((gap for gap in case.failing if gap.tensor not in buffers), case.failing[0])
    finding = Finding(
        round=case.number,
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
        finding.expected_weights = case.expected.shares.tolist()
        finding.found_weights = (np.round(case.fit.shares, 6) + 0.0).tolist()
    return finding


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _noise(case: Mismatch) -> Explanations:
    if NOISE_DEVIATION not in case.names and NOISE_MEAN not in case.names:
        return
    floats = case.round.floats
    rest = residual(case.found, case.expected, floats)
    # The right noise around a wrong mean also leaves too large a residual.
    for variant in variants(case.strategy, case.round, case.expected, case.found, case.number):
        other = replace(case.expected, value=variant.value)
        is_closer = np.linalg.norm(residual(case.found, other, floats)) < np.linalg.norm(rest)
        if is_closer and all(gap.ratio <= 1 for gap in noise_gaps(case.found, other, floats)):
            yield variant.cause, variant.message
    numbers = f"a residual of mean {rest.mean():.2g} and deviation {math.sqrt(np.mean(rest**2)):.4g}"
    defined = f"the defined noise has 0 and {case.expected.noise:.4g}"
    yield "wrong_noise", f"beyond the clipped mean lies {numbers}; {defined}"


def _untouched(case: Mismatch) -> Explanations:
    names, round = case.names, case.round
    if all(name not in round.floats and not case.found[name].any() for name in names):
        yield "integer_buffer_zeroed", f"an integer buffer came back as zero: {_listed(names)}"
    if _equal(case.found, round.model, names):
        if _equal(case.found, round.model, list(case.found)):
            yield "model_unchanged", "the global model was not updated"
        elif not set(names) & set(round.trainable):
            yield "buffers_left_out", f"buffers were left out of the aggregation: {_listed(names)}"
        yield "tensor_not_aggregated", f"not aggregated, and left as it was: {_listed(names)}"
    for client, reply in enumerate(round.replies):
        # A whole model from one client is a matter of weights or of selection, which come later.
        if _equal(case.found, reply, names) and not _equal(case.found, reply, list(case.found)):
            yield "tensor_not_aggregated", f"not aggregated, and taken from client {client}: {_listed(names)}"


def _equal(first: Weights, second: Weights, names: list[str]) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in names)


def _swapped(case: Mismatch) -> Explanations:
    if len(case.names) == 2:
        value, bound = case.expected.value, case.expected.bound
        first, second = sorted(case.names)
        if case.matches(first, value[second], bound[second]) and case.matches(second, value[first], bound[first]):
            yield "tensors_swapped", f"{first} and {second} were swapped"


def _variant(case: Mismatch) -> Explanations:
    stepped = [name for name in case.round.trainable if name in case.round.floats]
    if set(stepped) & set(case.names):
        for variant in variants(case.strategy, case.round, case.expected, case.found, case.number):
            bound = variant.bound or case.expected.bound
            if all(case.matches(name, variant.value[name], bound[name]) for name in stepped):
                yield variant.cause, variant.message


def _buffers(case: Mismatch) -> Explanations:
    if not set(case.names) & set(case.round.trainable):
        kind = "buffers" if set(case.names) & set(case.round.floats) else "integer buffers"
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
    if case.fit and case.expected.shares is not None and "clip_norm" not in case.expected.facts:
        counts = np.array(case.round.counts)
        if explanation := explain_shares(case.fit, case.expected.shares, counts, case.batch_size):
            yield explanation


def _scaled(case: Mismatch) -> Explanations:
    before, found, value = (
        flatten(weights, case.round.trainable) for weights in (case.round.model, case.found, case.expected.value)
    )
    wanted, taken = value - before, found - before
    factor = float(wanted @ taken / (wanted @ wanted)) if wanted.any() else 1.0
    if abs(factor - 1) > 1e-3 and np.linalg.norm(taken - factor * wanted) < 1e-3 * np.linalg.norm(taken):
        yield "step_scaled", f"the whole step is {factor:.4g} times the definition's"
