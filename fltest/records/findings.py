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
    reproduced: bool = False  # the cause is a known one, and gives the very arrays that were found


class Audit(Record):
    """The verdict on one run."""

    finding: Finding | None = None  # the first one
    later_findings: list[Finding] = []
    inconclusive: dict[int, str] = {}  # by round, why it could not be judged in full
    warnings: list[str] = []
    notes: list[str] = []
    error_over_bound: dict[int, float | None] = {}  # by round; above 1 fails
    seconds: float = 0.0

    @property
    def findings(self) -> list[Finding]:
        """All of them, in order."""
        return [self.finding, *self.later_findings] if self.finding else []

    def add(self, finding: Finding) -> None:
        """Append a finding."""
        if self.finding is None:
            self.finding = finding
        else:
            self.later_findings = [*self.later_findings, finding]
