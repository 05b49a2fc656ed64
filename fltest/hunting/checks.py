"""Writing the end of a reproducer, which says what it expects and compares that with what it finds.

Each piece of source here sets the variables `expected`, `found` and `is_right`.
"""

from dataclasses import replace

import numpy as np

from fltest._base.arrays import Weights, layout_problem
from fltest._base.causes import CATALOGUE
from fltest._base.errors import FLTestError
from fltest._base.rounds import Round
from fltest.diagnosis.comparison import NOISE_GAPS
from fltest.hunting.literals import literal, model_literal
from fltest.hunting.search import Example
from fltest.hunting.trial import judge_of
from fltest.strategies._bounds import Expectation, deviation_range

MOST_ALLOWED = 8  # results, where ties allow several

_CRASH = """\
expected, found, is_right = "a new model", "a new model", True
try:
    aggregate(MODEL, ROUNDS)
except Exception as error:
    traceback.print_exc()
    found, is_right = f"{type(error).__name__}: {error}", False
"""
_FORMULA = """\
# What the definition gives. With a tie there are several, and nan is an element that it leaves open.
ALLOWED = [
{allowed}]
TOLERANCE = {tolerance!r}


def is_close(array, value):
    return np.shape(array) == value.shape and np.all(np.isclose(array, value, rtol=0, atol=TOLERANCE) | np.isnan(value))


result = aggregate(MODEL, ROUNDS)
expected, found = ALLOWED[0], {{name: result.get(name) for name in ALLOWED[0]}}
is_right = any(all(is_close(found[name], allowed[name]) for name in allowed) for allowed in ALLOWED)
"""
_NOISE = """\
# Around this mean lies the noise, whose deviation is measured.
MEAN = {mean}

expected, found = {sigma:.6g}, float(np.sqrt(np.mean((aggregate(MODEL, ROUNDS)[{name!r}] - MEAN) ** 2)))
is_right = {low:.3f} * expected < found < {high:.3f} * expected  # six standard errors
"""
_UNFILTERED = """\
name = next(name for name in MODEL if MODEL[name].ndim == 0 and MODEL[name].dtype.kind == "f")
counts, values = zip(*((count, sent[name]) for count, sent in filter(None, ROUNDS[-1].values())))
plain, found = np.average(values, weights=counts), aggregate(MODEL, ROUNDS)[name]
expected, is_right = f"{name} filtered, and not the plain mean {plain:.6g}", not np.isclose(found, plain, 1e-3, 0)
"""
_SAME = "is_right = all(np.allclose(found[name], expected[name], 1e-3, 0, equal_nan=True) for name in expected)\n"
_LAWS = {
    "order_dependent": """\
expected = aggregate(MODEL, ROUNDS)  # the same replies in the opposite order must give the same
found = aggregate(MODEL, [*ROUNDS[:-1], dict(reversed(ROUNDS[-1].items()))])
"""
    + _SAME,
    "key_order_dependent": """\
in_order = {client: (count, {name: sent[name] for name in MODEL}) for client, (count, sent) in ROUNDS[-1].items()}
expected, found = aggregate(MODEL, [*ROUNDS[:-1], in_order]), aggregate(MODEL, ROUNDS)
"""
    + _SAME,
    "weights_not_normalised": """\
expected = ROUNDS[-1][0][1]  # every client sends this model
found = aggregate(MODEL, [*ROUNDS[:-1], {client: (count, expected) for client, (count, _) in ROUNDS[-1].items()}])
"""
    + _SAME,
    "non_finite": """\
expected, found = "finite values", aggregate(MODEL, ROUNDS)
is_right = all((np.isfinite(found[name]) | ~np.isfinite(MODEL[name])).all() for name in MODEL)
""",
}


def check_for(example: Example) -> str:
    """Return that source. Raises FLTestError, with the reason, for a failure that a script cannot show."""
    trial, finding = example.trial, example.symptom.finding
    if finding is None:
        return _CRASH
    if finding.stage == "privacy" and finding.cause == "scalar_not_clipped":
        return _UNFILTERED
    if finding.stage not in ("aggregation", "health"):
        raise FLTestError(f"it lies in {finding.stage}, which needs a whole federation")
    if not trial.context.trace.header.server.claims_definition and not CATALOGUE[finding.cause].is_never_meant:
        if finding.cause not in _LAWS:
            raise FLTestError("without a formula there is no number to expect; name one with --strategy")
        return _LAWS[finding.cause]
    *earlier, last = trial.context.rounds[: finding.round]
    if layout_problem(last.result, last.model):
        same = "{name: np.shape(array) for name, array in model.items()}"
        return (
            f"expected, found = ({same} for model in (MODEL, aggregate(MODEL, ROUNDS)))\nis_right = found == expected\n"
        )
    allowed = judge_of(trial.context, earlier).aggregates.allowed(last)
    if finding.tensor in NOISE_GAPS:
        return _noise(last, allowed[0])
    with np.errstate(all="ignore"):
        return _formula(last, allowed, finding.tensor)


def _noise(round: Round, expected: Expectation) -> str:
    name = max(round.layout.floats, key=lambda name: round.model[name].size)
    low, high = deviation_range(round.model[name].size)
    return _NOISE.format(mean=literal(expected.value[name]), sigma=expected.noise, name=name, low=low, high=high)


def _formula(round: Round, allowed: list[Expectation], tensor: str | None) -> str:
    """Only the failing tensor is compared, if it tells: another one may show another fault."""

    # A counter's mean may be turned into either neighbouring integer.
    counters = [name for name in round.model if name not in round.layout.floats]
    allowed = allowed + [
        replace(one, value=one.value | {name: whole(one.value[name]) for name in counters})
        for one in allowed
        for whole in ((np.floor, np.ceil) if counters else ())
    ]

    def gap(one: Expectation, names: list[str]) -> float:
        found, value = (
            np.concatenate([np.ravel(arrays[n]) for n in names]) for arrays in (round.result, _open(round, one))
        )
        errors = np.where(np.isnan(value) | (found == value), 0, np.abs(found - value))
        return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))

    def bound(names: list[str]) -> float:
        bounds = np.concatenate([np.ravel(one.bound[name]) for one in allowed for name in names])
        return float(bounds[np.isfinite(bounds)].max(initial=0)) + 6 * allowed[0].noise

    names = [tensor] if tensor in round.model else []
    if not names or min(gap(one, names) for one in allowed) <= bound(names):
        names = list(round.model)
    least, error = bound(names), min(gap(one, names) for one in allowed)
    # Room for a fix that rounds otherwise in an earlier round.
    tolerance = float(f"{max(least, min(10 * least, (least + error) / 2)):.3g}")
    texts = dict.fromkeys(
        model_literal({name: _open(round, one)[name] for name in names}, tolerance) for one in allowed
    )
    return _FORMULA.format(
        allowed="".join(f"    {text},\n" for text in list(texts)[:MOST_ALLOWED]), tolerance=tolerance
    )


def _open(round: Round, expected: Expectation) -> Weights:
    """NaN wherever the definition gives no number. A constant infinity stays."""
    return {
        name: np.where(np.isfinite(value + expected.bound[name]) | (value == round.model[name]), value, np.nan)
        for name, value in expected.value.items()
    }
