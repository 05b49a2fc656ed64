"""Privacy mods and filters: what goes in, against what comes out and what they claim."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fltest._base.arrays import Weights, float_names, layout_problem, update_of
from fltest.apps.calls import numbers_in
from fltest.apps.errors import place_of
from fltest.records.findings import Check, Verdict
from fltest.strategies._bounds import SIGMAS, deviation_range


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a mod or a filter says that it does. Unless `is_exact`, that is read from its names."""

    place: str
    clips: bool = False
    adds_noise: bool = False
    clip_norm: float | None = None
    element_limit: float | None = None
    deviation: float | None = None
    is_exact: bool = False


@dataclass(frozen=True)
class Passage:
    """One reply through one mod or filter. `received` is what to subtract from it to get the update."""

    claim: Claim
    received: Weights
    before: Weights
    after: Weights


def claim_from_names(code: Any, settings: Mapping[str, float]) -> Claim | None:
    """For a user's own: by its name, its attributes, the variables that it uses, and the settings sent to it."""
    function, variables = getattr(code, "func", code), dict(getattr(code, "keywords", {}))
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        defaults = {name: one.default for name, one in inspect.signature(function).parameters.items()}
        variables = {**used.globals, **used.nonlocals, **defaults, **variables}
        title = function.__qualname__
    else:
        variables, title = {**vars(type(code)), **getattr(code, "__dict__", {})}, type(code).__name__

    def number(pattern: str, values: Mapping[str, Any]) -> float | None:
        words = {re.sub(r"[-_]", "", name.lower()): value for name, value in numbers_in(values).items()}
        return next((value for word, value in words.items() if re.fullmatch(pattern, word)), None)

    norm = r"(clip(ping)?|max(grad|update)?|l2)norm(clip)?|clip(ping)?(bound|threshold)?"
    is_clipper = bool(re.search("clip", title, re.IGNORECASE))
    clip_norm = number(norm, variables) or (number(norm, settings) if is_clipper else None)
    deviation = number(r"(noise)?(sigma|std|stddev)", variables)
    if deviation is None and clip_norm and (multiplier := number("noisemultiplier", variables)) is not None:
        deviation = multiplier * clip_norm
    is_noiser = bool(re.search("nois[ey]|gauss|laplace|local_?dp", title, re.IGNORECASE))
    claim = Claim(
        place=place_of(code),
        clips=is_clipper or clip_norm is not None,
        adds_noise=is_noiser if deviation is None else deviation > 0,
        clip_norm=clip_norm,
        deviation=deviation,
    )
    return claim if claim.clips or claim.adds_noise else None


def check_privacy(passages: Iterable[Passage]) -> Iterator[Check]:
    """A check for each mod or filter that claims to clip or to add noise."""
    by_place = defaultdict(list)
    for passage in passages:
        by_place[passage.claim.place].append(passage)
    for place, own in by_place.items():
        verdicts = [_judge(passage) for passage in own]
        order = ["FAIL", "INCONCLUSIVE", "PASS"]
        verdict = min(verdicts, key=lambda one: (order.index(one.status), one.warning is not None))
        yield Check.of(f"{place.rpartition(', ')[2]} does what it claims", verdict)


def _judge(passage: Passage) -> Verdict:
    claim, names = passage.claim, float_names(passage.before)
    if not names or layout_problem(passage.after, passage.before):
        return Verdict("INCONCLUSIVE", "it changes the tensors' names or shapes")
    base = (
        {name: np.zeros(1) for name in names} if layout_problem(passage.received, passage.before) else passage.received
    )
    updates = [
        [update_of(model[name], base[name]).ravel() for name in names] for model in (passage.before, passage.after)
    ]
    before, after = map(np.concatenate, updates)
    if not np.isfinite(before).all():
        return Verdict("INCONCLUSIVE", "the update that it was given is not finite")
    magnitudes = [np.abs(passage.after[name]) + np.abs(base[name]).astype(passage.after[name].dtype) for name in names]
    errors = np.concatenate(
        [2 * np.spacing(np.nan_to_num(one, posinf=0)).ravel() for one in magnitudes], dtype=np.float64
    )
    if claim.adds_noise:
        return _judge_noise(claim, before, after, math.sqrt(np.mean(errors**2)))
    if claim.element_limit is not None:
        limit, sizes, what = claim.element_limit, [np.abs(one).max() for one in (before, after)], "largest value"
    elif claim.clip_norm is not None:
        limit, sizes, what = claim.clip_norm, [np.linalg.norm(one) for one in (before, after)], "norm"
    else:
        return Verdict("INCONCLUSIVE", "it states no norm that FLTest can read; name it `clipping_norm`")
    allowed = limit * (1 + 1e-4) + np.linalg.norm(errors)
    if sizes[1] <= allowed:
        warning = None if sizes[0] > allowed else "no update reached its limit, so nothing was clipped"
        return Verdict("PASS", f"the update's {what} is {sizes[1]:.4g}, within {limit:.4g}", warning=warning)
    message = f"{claim.place}: the update that it lets out has the {what} {sizes[1]:.4g}, beyond its {limit:.4g}"
    if not claim.is_exact and sizes[1] < sizes[0] and all(np.linalg.norm(one) <= allowed for one in updates[1]):
        message += "; each tensor is within it, so take one norm over all tensors"
    else:
        message += "; scale the update (reply − received), and put the result into the reply"
    return Verdict("FAIL", message, "not_clipped")


def _judge_noise(claim: Claim, before: np.ndarray, after: np.ndarray, rounding: float) -> Verdict:
    """Whatever clipping did lies along the update. The rest is the noise."""
    length = float(np.linalg.norm(before))
    along = float(after @ before) / length if length else 0.0
    rest = after - along * before / (length or 1)
    size = max(1, after.size - bool(length))
    found, sigma = float(np.linalg.norm(rest)) / math.sqrt(size), claim.deviation
    if after.size < 2 or (sigma is not None and sigma < 4 * rounding):
        return Verdict("INCONCLUSIVE", "its noise is too small to tell from rounding")
    if found <= rounding + 1e-12 * length:
        message = f"{claim.place}: it adds no noise to what leaves the client; put the noised arrays into the reply"
        return Verdict("FAIL", message, "noise_missing")
    if sigma is None:
        return Verdict(
            "INCONCLUSIVE", f"it changes the reply by {found:.4g}, and states no deviation that FLTest can read"
        )
    low, high = deviation_range(size)
    # A user's `sigma` may be a multiple of the clipping norm.
    meanings = [sigma] if claim.is_exact or not claim.clip_norm else [sigma, sigma * claim.clip_norm]
    if not any(one * low - rounding <= found <= one * high + rounding for one in meanings):
        message = f"{claim.place}: its noise has the deviation {found:.4g}, and it claims {sigma:.4g}"
        return Verdict("FAIL", message, "wrong_noise")
    if claim.clip_norm is not None and along > claim.clip_norm * (1 + 1e-4) + SIGMAS * (max(meanings) + rounding):
        message = f"{claim.place}: under its noise lies an update of norm {along:.4g}, beyond its {claim.clip_norm:.4g}"
        return Verdict("FAIL", message, "not_clipped")
    is_hidden = claim.clip_norm is not None and length < claim.clip_norm + SIGMAS * max(meanings)
    warning = "no update stood out from its norm and its noise, so its clipping is not tested" if is_hidden else None
    return Verdict("PASS", f"its noise has the deviation {found:.4g}; it claims {sigma:.4g}", warning=warning)
