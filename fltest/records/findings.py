"""What an audit found."""

from typing import Literal, NamedTuple

from fltest.records.stored import Record

Stage = Literal["participation", "delivery", "aggregation", "health"]
CheckStatus = Literal["PASS", "FAIL", "SKIP", "INCONCLUSIVE"]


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


class Verdict(NamedTuple):
    """What one check of an app found. SKIP means that it does not apply."""

    status: CheckStatus
    message: str
    cause: str | None = None
    warning: str | None = None


class Check(Record):
    """A verdict, under the name of what is checked."""

    name: str
    status: CheckStatus
    message: str
    cause: str | None = None
    warning: str | None = None

    @classmethod
    def of(cls, name: str, verdict: Verdict) -> "Check":
        """The check with that verdict."""
        return cls(name=name, **verdict._asdict())


class Audit(Record):
    """The verdict on one run."""

    finding: Finding | None = None  # the first one
    later_findings: list[Finding] = []
    inconclusive: dict[int, str] = {}  # by round, why it could not be judged in full
    warnings: list[str] = []
    notes: list[str] = []
    error_over_bound: dict[int, float | None] = {}  # by round; above 1 fails
    seconds: float = 0.0
    # Only of an app:
    checks: list[Check] = []  # of its clients, its evaluation and its privacy mods
    is_built_in: bool = False  # the framework's own code aggregated
    laws: str | None = None  # what was checked in place of a formula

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
