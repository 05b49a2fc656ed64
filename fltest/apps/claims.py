"""What a user's own privacy mod or filter claims, as far as its code and its names tell.

A claim only says what to measure. A name alone makes no claim of noise: the code must also draw random numbers.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from fltest.apps.errors import place_of
from fltest.checks._replay import numbers_in
from fltest.trace.format import Claim

_NORM = r"(clip(ping)?|max(grad|update)?|l2)norm(clip)?|clip(ping)?(bound|threshold)?"
_NOISE = re.compile(r"nois[ey]|gauss|laplac|local_?dp", re.IGNORECASE)
_SAMPLER = re.compile(r"(^|_)normal(_|$)|randn|gauss|laplac|^(add|apply)_.*noise", re.IGNORECASE)
_ONLY_WATCHES = re.compile(
    r"(^|[._])(log|print|monitor|report|debug|measure|track)|logger|logging|monitor", re.IGNORECASE
)


def claim_of(code: Any, settings: Mapping[str, float]) -> Claim | None:
    """Read it from the title, the attributes, the variables that the code uses, and the settings sent to it."""
    function, variables = getattr(code, "func", code), dict(getattr(code, "keywords", {}))
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        defaults = {name: one.default for name, one in inspect.signature(function).parameters.items()}
        variables = {**used.globals, **used.nonlocals, **defaults, **variables}
        title, functions = function.__qualname__, [function]
    else:
        variables, title = {**vars(type(code)), **getattr(code, "__dict__", {})}, type(code).__name__
        functions = [one for _, one in inspect.getmembers(type(code), inspect.isfunction)]
    if _ONLY_WATCHES.search(title):
        return None
    is_clipper = bool(re.search("clip", title, re.IGNORECASE))
    clip_norm = _number(_NORM, variables) or (_number(_NORM, settings) if is_clipper else None)
    deviation = _number(r"(noise)?(sigma|std|stddev)", variables)
    if deviation is None and clip_norm and (multiplier := _number("noisemultiplier", variables)) is not None:
        deviation = multiplier * clip_norm
    draws = any(_SAMPLER.search(name) for one in functions for name in _names_used(one.__code__, one.__globals__))
    adds_noise = draws and (bool(_NOISE.search(title)) if deviation is None else deviation > 0)
    clips = is_clipper or clip_norm is not None
    claim = Claim(place=place_of(code), clips=clips, adds_noise=adds_noise, clip_norm=clip_norm, deviation=deviation)
    return claim if clips or adds_noise else None


def _number(pattern: str, values: Mapping[str, Any]) -> float | None:
    words = {re.sub(r"[-_]", "", name.lower()): value for name, value in numbers_in(values).items()}
    return next((value for word, value in words.items() if re.fullmatch(pattern, word)), None)


def _names_used(code: CodeType, module: Mapping[str, Any], depth: int = 2) -> Iterator[str]:
    """Yield the names in a function, in its inner functions, and in the functions that it calls."""
    yield from (name for name in code.co_names if not isinstance(module.get(name), int | float))
    for inner in code.co_consts:
        yield from _names_used(inner, module, depth) if isinstance(inner, CodeType) else ()
    for called in filter(inspect.isfunction, map(module.get, code.co_names) if depth else ()):
        yield from _names_used(called.__code__, called.__globals__, depth - 1)
