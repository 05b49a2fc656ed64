"""How finely, and how far, each tensor's type counts."""

import functools
from typing import NamedTuple

from fltest._base.rounds import Round


class Precision(NamedTuple):
    """`epsilon` is twice the relative error of one rounding, and `tiny` what underflow may lose."""

    name: str
    epsilon: float
    tiny: float
    largest: float


FLOAT32 = Precision("float32", 2.0**-23, 2.0**-126, 3.4e38)
_PRECISIONS = {
    # Its smallest normal number is as large as many weights, so this is four steps of its subnormal ones.
    "float16": Precision("float16", 2.0**-10, 2.0**-22, 65504.0),
    "bfloat16": Precision("bfloat16", 2.0**-7, 2.0**-126, 3.3e38),
    "float32": FLOAT32,
    "float64": Precision("float64", 2.0**-52, 2.0**-1022, 1.7e308),
}


_name_of = functools.cache(str)


def precision_of(round: Round, name: str) -> Precision:
    """The coarser of the model's own type and the replies'. Integers may be averaged in float32."""
    if name not in round.layout.floats:
        return FLOAT32
    # Asking a dtype for its name is slow, so each is asked once.
    types = [round.layout.dtypes[name], *map(_name_of, {reply.arrays[name].dtype for reply in round.replies})]
    return max((_PRECISIONS[one] for one in types if one in _PRECISIONS), key=lambda one: one.epsilon)


def coarsest(round: Round) -> Precision:
    """Of all the floating-point tensors: what a norm or a distance over the model may be computed in."""
    return max(
        (precision_of(round, name) for name in round.layout.floats), key=lambda one: one.epsilon, default=FLOAT32
    )
