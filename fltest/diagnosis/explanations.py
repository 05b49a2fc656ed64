"""Finding out why an aggregate is not the formula's.

Each explanation is tested against the arrays before it is given.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fltest._base.causes import NO_LEARNING, WRONG_BUFFERS, WRONG_MODEL, Cause
from fltest.diagnosis.comparison import NOISE_DEVIATION, NOISE_GAPS, Comparison
from fltest.diagnosis.description import describe_difference, listed
from fltest.diagnosis.lineage import Lineage
from fltest.diagnosis.mismatch import Mismatch
from fltest.diagnosis.weighting import OTHER_WEIGHTS, explain_shares
from fltest.records.findings import Finding
from fltest.strategies import Strategy
from fltest.strategies._causes import (
    BUFFERS_DIFFER,
    CLIP_NORM_WRONG_WAY,
    NOT_CLIPPED,
    WRONG_NOISE,
)
from fltest.strategies._definition import Mistake

UNEXPLAINED = Cause(
    "unexplained",
    "The new model is not the definition's, and no known mistake gives it.",
    WRONG_MODEL,
    "Compare the round's saved arrays. If the server runs another algorithm, name it as the strategy.",
    is_vague=True,
)
WRONG_MEAN_UNDER_NOISE = Cause(
    "wrong_mean_under_noise",
    "The noise has the defined size, and what lies under it is not the clipped mean.",
    WRONG_MODEL,
    "Run it without noise, which shows the fault in the mean.",
)
INTEGER_BUFFER_ZEROED = Cause(
    "integer_buffer_zeroed",
    "An integer buffer came back as zero.",
    "Counters and position ids are lost.",
    "Average integer tensors in a floating-point type, and round the result.",
)
MODEL_UNCHANGED = Cause(
    "model_unchanged", "The global model was not updated.", NO_LEARNING, "Store the aggregate as the new global model."
)
BUFFERS_LEFT_OUT = Cause(
    "buffers_left_out",
    "The buffers were left as they were, and only the parameters were aggregated.",
    WRONG_BUFFERS,
    "Aggregate the whole `state_dict()`, and not only `parameters()`.",
)
TENSOR_NOT_AGGREGATED = Cause(
    "tensor_not_aggregated",
    "Some tensors were left as they were, or taken from one client.",
    WRONG_MODEL,
    "Aggregate every tensor that the clients send.",
)
TENSORS_SWAPPED = Cause(
    "tensors_swapped",
    "Two tensors of one shape have changed places.",
    WRONG_MODEL,
    "Pair tensors by their names, and not by their order.",
    is_never_meant=True,
)
NOT_STEPPED = Cause(
    "not_stepped",
    "Some parameters were averaged, and not stepped by the server's optimizer.",
    WRONG_MODEL,
    "Give the optimizer every parameter, also one that has two names.",
)
EARLIER_MODEL_RETURNED = Cause(
    "earlier_model_returned",
    "The new global model is that of an earlier round.",
    "The rounds in between are lost.",
    "Return the aggregate, and not a model that was kept.",
)
FLOAT16_AGGREGATE = Cause(
    "float16_aggregate",
    "The aggregate was rounded to float16.",
    "Updates below float16's precision are lost.",
    "Keep the model's own type.",
)
FLOAT32_AGGREGATE = Cause(
    "float32_aggregate",
    "A float64 model was aggregated with float32's precision.",
    "Updates below float32's precision are lost.",
    "Keep the weights and the sum in float64.",
)
WRONG_CLIP_NORM = Cause(
    "wrong_clip_norm",
    "The updates were clipped to another norm than the defined one.",
    "The noise no longer fits the norm, so the privacy or the accuracy suffers.",
    "Clip to the configured norm, taken over all tensors at once.",
    is_vague=True,
)
STEP_SCALED = Cause(
    "step_scaled",
    "The whole step is a multiple of the definition's.",
    "The server trains at another rate than it was given.",
    "Apply the server's learning rate once, and divide by the right total.",
    is_vague=True,
)


class Explanation(NamedTuple):
    """A cause and its sentence. `covers` names the tensors that it explains, or describes unless `reproduced`."""

    cause: Cause
    message: str
    covers: Collection[str]
    reproduced: bool = True


def diagnose(strategy: Strategy, comparison: Comparison, lineage: Lineage) -> Iterator[Finding]:
    """Yield the first explanation that fits, and then one for the tensors that it leaves, so that none is hidden."""
    case = Mismatch(strategy, comparison, lineage)
    while case.names:
        is_noisy = not set(case.names).isdisjoint(NOISE_GAPS)
        explanations = (
            _noise(case) if is_noisy else (one for explain in _EXPLAINERS for one in explain(case) if one.covers)
        )
        explanation = next(explanations, None) or Explanation(
            UNEXPLAINED, describe_difference(case), case.names, reproduced=False
        )
        yield _finding(case, explanation)
        case.names = [name for name in case.names if name not in explanation.covers]


def _finding(case: Mismatch, explanation: Explanation) -> Finding:
    round, shares = case.round, case.expected.shares
    gaps = [gap for gap in case.comparison.failing if gap.tensor in explanation.covers]
    # A counter that is off dwarfs every other gap, and is seldom what the explanation is about.
    buffers = set(case.found) - set(round.layout.trainable)
    worst = next((gap for gap in gaps if gap.tensor not in buffers), gaps[0])
    finding = Finding(
        round=round.number,
        stage="aggregation",
        cause=explanation.cause,
        message=explanation.message,
        tensor=worst.tensor,
        error=worst.error,
        bound=worst.bound,
        reproduced=explanation.reproduced,
    )
    if case.has_parameters and case.fit and shares is not None and not np.allclose(case.fit.shares, shares, atol=1e-5):
        finding.clients = [reply.client for reply in round.replies]
        finding.expected_weights = shares.tolist()
        finding.found_weights = (np.round(case.fit.shares, 6) + 0.0).tolist()
    return finding


def _noise(case: Mismatch) -> Iterator[Explanation]:
    comparison, sigma = case.comparison, case.expected.noise
    rest = comparison.residual(case.expected.value)
    # The right noise around a wrong mean also leaves too large a residual.
    for mistake in case.mistakes:
        value = case.expected.value | mistake.value
        is_closer = np.linalg.norm(comparison.residual(value)) < np.linalg.norm(rest)
        if is_closer and all(gap.ratio <= 1 for gap in comparison.noise_gaps(value, sigma)):
            yield Explanation(mistake.cause, mistake.message, [*NOISE_GAPS, *case.reproduced_by(mistake)])
    deviation = math.sqrt(np.mean(rest**2))
    if NOISE_DEVIATION not in case.names:
        message = "the noise has the defined size, and what lies under it is not the clipped mean"
        yield Explanation(WRONG_MEAN_UNDER_NOISE, message, NOISE_GAPS, reproduced=False)
    is_noise = all(gap.ratio <= 1 for gap in comparison.noise_gaps(case.expected.value, deviation))
    numbers = f"a residual of mean {rest.mean():.2g} and deviation {deviation:.4g}"
    message = f"beyond the clipped mean lies {numbers}; the defined noise has 0 and {sigma:.4g}"
    yield Explanation(WRONG_NOISE, message, NOISE_GAPS, is_noise)


def _untouched(case: Mismatch) -> Iterator[Explanation]:
    names, round, everything = case.names, case.round, list(case.found)
    if all(name not in round.layout.floats and not case.found[name].any() for name in names):
        yield Explanation(INTEGER_BUFFER_ZEROED, f"an integer buffer came back as zero: {listed(names)}", names)
    if case.resembles(round.model, names):
        if case.resembles(round.model, everything):
            how = "" if case.equals(round.model, everything) else ": it moved by rounding only"
            yield Explanation(MODEL_UNCHANGED, f"the global model was not updated{how}", names)
        elif not case.has_parameters:
            yield Explanation(BUFFERS_LEFT_OUT, f"buffers were left out of the aggregation: {listed(names)}", names)
        yield Explanation(TENSOR_NOT_AGGREGATED, f"not aggregated, and left as it was: {listed(names)}", names)
    for reply in round.replies if len(round.replies) > 1 else ():  # a single reply is also the mean
        # A whole model from one client is a matter of weights or of selection, which come later.
        if case.equals(reply.arrays, names) and not case.equals(reply.arrays, everything):
            message = f"not aggregated, and taken from client {reply.client}: {listed(names)}"
            yield Explanation(TENSOR_NOT_AGGREGATED, message, names)


def _swapped(case: Mismatch) -> Iterator[Explanation]:
    if len(case.names) == 2:
        value, bound = case.expected.value, case.expected.bound
        first, second = sorted(case.names)
        if case.matches(first, value[second], bound[second]) and case.matches(second, value[first], bound[first]):
            yield Explanation(TENSORS_SWAPPED, f"{first} and {second} were swapped", case.names)


def _mistake(case: Mismatch) -> Iterator[Explanation]:
    """A mistake must give every parameter that it speaks of. Those that speak of buffers alone come last."""
    for mistake in case.mistakes:
        bound = mistake.bound or case.expected.bound
        parameters = [name for name in case.round.layout.trainable if name in mistake.value]
        if bool(parameters) == case.has_parameters and all(
            case.matches(name, mistake.value[name], bound[name]) for name in parameters
        ):
            yield Explanation(mistake.cause, mistake.message, case.reproduced_by(mistake))


def _not_stepped(case: Mismatch) -> Iterator[Explanation]:
    if "averaged" in case.expected.facts:
        names = case.reproduced_by(Mistake(NOT_STEPPED, "", *case.expected.facts["averaged"]))
        yield Explanation(NOT_STEPPED, f"averaged, and not stepped by the server optimizer: {listed(names)}", names)


def _earlier(case: Mismatch) -> Iterator[Explanation]:
    origin = case.lineage.origin_of(case.found, case.names, case.round)
    if origin and origin.kind == "global" and case.has_parameters:
        yield Explanation(EARLIER_MODEL_RETURNED, f"the new global model is {origin.words} again", case.names)


def _buffers(case: Mismatch) -> Iterator[Explanation]:
    if not case.has_parameters:
        kind = "buffers" if set(case.names) & set(case.round.layout.floats) else "integer buffers"
        message = f"{kind} do not follow the definition: {describe_difference(case)}"
        yield Explanation(BUFFERS_DIFFER, message, case.names, reproduced=False)


def _rounded(case: Mismatch) -> Iterator[Explanation]:
    found, value, bound = (case.flat(one, case.names) for one in (case.found, case.expected.value, case.expected.bound))
    if np.array_equal(found, found.astype(np.float16)) and np.allclose(found, value, rtol=2e-3, atol=1e-6):
        yield Explanation(FLOAT16_AGGREGATE, "the aggregate was rounded to float16", case.names)
    is_float64 = all(case.round.layout.dtypes[name] == "float64" for name in case.names)
    # A bound that also allows for quantisation would grow so wide that every fault fits.
    wider = bound * 2.0 ** (52 - 23)
    if is_float64 and np.all(np.abs(found - value) <= wider) and np.median(wider) < np.abs(value).max() / 100:
        yield Explanation(FLOAT32_AGGREGATE, "a float64 model was aggregated with float32's precision", case.names)


def _clip_norm(case: Mismatch) -> Iterator[Explanation]:
    facts = case.expected.facts
    if not case.strategy.clips or not case.fit:
        return
    kept = case.fit.shares / case.round.shares
    used = float(np.max(kept * facts["norms"]))
    if not np.allclose(kept, np.minimum(1, used / facts["norms"]), atol=1e-3):
        return
    wanted, before, covers = facts["clip_norm"], facts["previous_clip_norm"], _fitted(case)
    if math.isclose(used, min(wanted, float(np.max(facts["norms"]))), rel_tol=1e-4):
        return  # the clipping is right, so the fault lies elsewhere
    if np.allclose(kept, 1, atol=1e-4):
        message = f"no update was clipped, not even one of norm {used:.4g}; the definition clips them to {wanted:.4g}"
        yield Explanation(NOT_CLIPPED, message, covers)
    elif (used - before) * (wanted - before) < 0 and not math.isclose(used, before, rel_tol=1e-4):
        message = f"the clipping norm moved the wrong way: from {before:.4g} to {used:.4g}, not to {wanted:.4g}"
        yield Explanation(CLIP_NORM_WRONG_WAY, message, covers)
    yield Explanation(WRONG_CLIP_NORM, f"updates were clipped to norm {used:.4g}, not {wanted:.4g}", covers)


def _weights(case: Mismatch) -> Iterator[Explanation]:
    if not case.fit or case.expected.shares is None or case.strategy.clips:
        return
    if explained := explain_shares(case.fit, case.expected.shares, case.round):
        yield Explanation(*explained, _fitted(case), reproduced=explained[0] != OTHER_WEIGHTS)


def _fitted(case: Mismatch) -> list[str]:
    """The tensors still to explain that the fitted weights give."""
    assert case.fit is not None
    round, fit, names = case.expected.filtered or case.round, case.fit, []
    for name in case.names:
        value = round.combine(name, np.where(np.abs(fit.shares) > 1e-9, fit.shares, 0)) + fit.leftover * round.model[
            name
        ].astype(np.float64)
        step = np.abs(case.flat(case.found, [name]) - case.flat(round.model, [name]))
        bound = 2 * case.expected.bound[name] * max(1, np.abs(fit.shares).sum()) + 1e-3 * step.mean()
        if case.matches(name, value, bound):
            names.append(name)
    return names


def _scaled(case: Mismatch) -> Iterator[Explanation]:
    def is_scaled(names: list[str], factor: float) -> bool:
        before, found, value = (case.flat(one, names) for one in (case.round.model, case.found, case.expected.value))
        return bool(np.linalg.norm(found - before - factor * (value - before)) < 1e-3 * np.linalg.norm(found - before))

    trainable = list(case.round.layout.trainable)
    wanted, taken = (
        case.flat(one, trainable) - case.flat(case.round.model, trainable) for one in (case.expected.value, case.found)
    )
    factor = float(wanted @ taken / (wanted @ wanted)) if wanted.any() else 1.0
    if abs(factor - 1) > 1e-3 and is_scaled(trainable, factor):
        covers = [name for name in case.names if name in trainable or is_scaled([name], factor)]
        yield Explanation(STEP_SCALED, f"the whole step is {factor:.4g} times the definition's", covers)


_EXPLAINERS = (
    _untouched,
    _swapped,
    _mistake,
    _not_stepped,
    _earlier,
    _buffers,
    _rounded,
    _clip_norm,
    _weights,
    _scaled,
)
