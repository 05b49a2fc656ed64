"""A definition as a few named steps, so that the diagnosis can try single changes to it.

Each is Python on arrays, for the parameters alone. `d` is what flows from step to step, and starts as the clients'
models. The names of a strategy's parameters stand for their values, `t` counts the aggregations, and `n` the replies.
"""

from typing import NamedTuple

# The operands that may be taken for one another, and what each is called.
ARRAYS = {
    "d": "the update",
    "m": "the momentum",
    "v": "the second moment",
    "x": "the global model",
    "y": "the clients' models",
}
SHARES = {"p": "the shares of the examples", "u": "equal shares", "w": "the example counts"}


class Step(NamedTuple):
    """`without` is what stands in its place if it is dropped, and `state` how the variable that it keeps starts."""

    name: str
    formula: str
    without: str = "pass"
    state: str = ""


UPDATE = Step("update", "d = y - x")
MEAN = Step("mean", "d = total(p * d)")
PLAIN_MEAN = Step("mean", "d = total(u * d)")
RATE = Step("rate", "d = eta * d")
NEW_MODEL = Step("new model", "x = x + d")
CLIP = Step("clip", "d = d * minimum(1, clip_norm / norm(d))")
