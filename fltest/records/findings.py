"""What an audit found."""

from typing import Any, Literal, NamedTuple

from fltest.records.stored import Record

Stage = Literal["participation", "delivery", "training", "aggregation", "health", "privacy", "evaluation"]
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


class Reproducer(Record):
    """A script that needs the framework alone, and what it printed when FLTest ran it."""

    source: str
    expected: str
    found: str


class HuntFailure(Record):
    """One way in which synthetic rounds failed, and the smallest example of it."""

    cause: str
    part: str  # what is wrong: a stage, "buffers", "crash" or "hang"
    is_vague: bool  # the cause describes the arrays, and several faults may share it
    needs: list[str]  # the features without which its example did not fail so
    count: int  # of scenarios
    beside: str | None = None  # a cause that the example shows without those features too
    finding: Finding | None = None  # None for a crash
    error: str | None = None
    strategy: str | dict[str, Any]
    clients: int
    rounds: int
    numbers: int  # in the model
    reproducer: Reproducer | None = None
    no_reproducer: str | None = None  # why


class HuntTally(Record):
    """What became of the ordinary inputs, or of the hostile ones. All is counted in rounds."""

    rounds: int = 0
    passed: int = 0
    failed: int = 0
    unjudged: dict[str, int] = {}
    refusals: dict[str, int] = {}


class HuntRecord(Record):
    """A hunt of one strategy on one backend. `untried` names the features that its rounds did not reach."""

    ordinary: HuntTally = HuntTally()
    hostile: HuntTally = HuntTally()
    untried: list[str] = []
    failures: list[HuntFailure] = []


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
    hunt: HuntRecord | None = None  # of synthetic rounds, in place of findings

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
