"""What an audit found."""

from typing import Literal

from fltest.records.stored import Record

Stage = Literal["participation", "delivery", "aggregation", "health"]


class Finding(Record):
    """What went wrong in one round. `cause` is a short stable name."""

    round: int
    stage: Stage
    cause: str
    message: str
    tensor: str | None = None
    error: float | None = None
    bound: float | None = None
    clients: list[int | str] | None = None  # whose the weights are
    expected_weights: list[float] | None = None
    found_weights: list[float] | None = None


class Audit(Record):
    """The verdict on one run."""

    finding: Finding | None = None  # the first one
    warnings: list[str] = []
    error_over_bound: dict[int, float | None] = {}  # by round; above 1 fails
    seconds: float = 0.0
