"""What a user's own privacy mod or filter claims, as far as its code and its names tell.

A claim only says what to measure. A name alone makes no claim of noise: the code must also draw random numbers. And a
mod that only reads a norm, as to log it, is not blamed for leaving a reply as it is.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from fltest.apps.errors import place_of
from fltest.checks._replay import numbers_in
from fltest.trace.format import Claim

_NORM = r"(clip(ping)?|max(grad|update)?|l2)norm(clip)?|clip(ping)?(bound|threshold)?"
_NOISE = re.compile(r"nois[ey]|gauss|laplac|local_?dp", re.IGNORECASE)
_SAMPLER = re.compile(r"(^|_)normal(_|$)|randn|gauss|laplac|^(add|apply)_.*noise", re.IGNORECASE)


def claim_of(code: Any, settings: Mapping[str, float]) -> Claim | None:
    """Read it from the title, the attributes, the variables that the code uses, and the settings sent to it."""
    function, variables = getattr(code, "func", code), dict(getattr(code, "keywords", {}))
    if inspect.isfunction(function):
        defaults = {name: one.default for name, one in inspect.signature(function).parameters.items()}
        variables = {**inspect.getclosurevars(function).nonlocals, **defaults, **variables}
        title, functions = function.__qualname__, [function]
    else:
        variables, title = {**vars(type(code)), **getattr(code, "__dict__", {})}, type(code).__name__
        functions = [one for _, one in inspect.getmembers(type(code), inspect.isfunction)]
    for _ in range(2):  # with the functions that they call
        called = (one.__globals__.get(name) for one in functions for name in _names_in(one.__code__))
        functions = list(dict.fromkeys([*functions, *filter(inspect.isfunction, called)]))
    used = {name: one.__globals__.get(name) for one in reversed(functions) for name in _names_in(one.__code__)}
    variables |= {name: value for name, value in used.items() if name not in variables}
    is_clipper = bool(re.search("clip", title, re.IGNORECASE))
    clip_norm = _number(_NORM, variables) or (_number(_NORM, settings) if is_clipper else None)
    deviation = _number(r"(noise)?(sigma|std|stddev)", variables)
    if deviation is None and clip_norm and (multiplier := _number("noisemultiplier", variables)) is not None:
        deviation = multiplier * clip_norm
    draws = any(_SAMPLER.search(name) for name in used if not isinstance(variables[name], int | float))
    claim = Claim(
        place=place_of(code),
        clips=is_clipper or clip_norm is not None,
        adds_noise=draws and (bool(_NOISE.search(title)) if deviation is None else deviation > 0),
        clip_norm=clip_norm,
        deviation=deviation,
        may_only_watch=not any(map(_scales_to_a_norm, functions)),
        is_per_tensor=bool(re.search("layer|tensor", title, re.IGNORECASE)),
    )
    return claim if claim.clips or claim.adds_noise else None


def _folded(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _number(pattern: str, values: Mapping[str, Any]) -> float | None:
    return next((value for name, value in numbers_in(values).items() if re.fullmatch(pattern, _folded(name))), None)


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global names and the attributes in a function, also in its comprehensions and inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _scales_to_a_norm(function: FunctionType) -> bool:
    """Whether it divides a clipping norm by something, or calls a function that clips."""
    with suppress(OSError, SyntaxError):  # its source is gone, or is part of a line
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match node:
                case ast.BinOp(op=ast.Div()) if re.search(_NORM, _folded(ast.unparse(node.left))):
                    return True
                case ast.Call() if re.search(
                    r"(^|\.)(clip|clamp)(_inputs|_update|_grad|_by|$)", ast.unparse(node.func)
                ):
                    return True
    return False
