"""What the checks found in one run, as it is stored in a cell's record and in the reports."""

from typing import Any, Literal, Self

from fltest.records.privacy import Mechanism
from fltest.records.stored import Record

Stage = Literal["participation", "delivery", "training", "aggregation", "health", "privacy", "evaluation", "client"]
CheckStatus = Literal["PASS", "FAIL", "SKIP", "INCONCLUSIVE"]


class Finding(Record):
    """Something that went wrong, with its evidence. `cause` is a name in the catalogue of causes."""

    round: int
    stage: Stage
    cause: str
    message: str
    client: int | str | None = None
    action: str | None = None  # the type of the message, if it lies in a call of a Flower client
    place: str | None = None  # the user's file and function
    tensor: str | None = None
    error: float | None = None
    bound: float | None = None
    clients: list[int | str] | None = None  # whose the weights are
    expected_weights: list[float] | None = None
    found_weights: list[float] | None = None
    reproduced: bool = False  # the cause is a known one, and gives the very arrays that were found

    @property
    def is_of_a_call(self) -> bool:
        """Whether it lies inside one client, and not in what the server did with that client."""
        return self.client is not None and self.stage in ("training", "privacy", "client")


class Unchecked(Record):
    """Something that was not checked, why not, and how to get it checked if there is a way."""

    what: str
    why: str
    how: str | None = None


class Verdict(Record):
    """The answer of one check: it holds, it fails with a finding, or it was not made.

    One that was not made is INCONCLUSIVE if it was tried and could not tell, and SKIP if there was nothing to try.
    """

    name: str = ""  # the judge gives it the check's question
    status: CheckStatus
    message: str
    cause: str | None = None
    finding: Finding | None = None
    warning: str | None = None
    how: str | None = None  # to get it checked
    clients: list[int | str] | None = None  # that it speaks of, unless it speaks of all

    @classmethod
    def holds(cls, message: str, warning: str | None = None) -> Self:
        """The check was made, and found nothing wrong."""
        return cls(status="PASS", message=message, warning=warning)

    @classmethod
    def fails(cls, finding: Finding) -> Self:
        """The check was made, and found this."""
        return cls(status="FAIL", message=finding.message, cause=finding.cause, finding=finding)

    @classmethod
    def cannot_tell(cls, why: str, how: str | None = None) -> Self:
        """The check was tried, without an answer."""
        return cls(status="INCONCLUSIVE", message=why, how=how)

    @classmethod
    def not_made(cls, why: str, how: str | None = None, *, warning: str | None = None) -> Self:
        """The check does not apply, or the subject cannot give what it needs."""
        return cls(status="SKIP", message=why, how=how, warning=warning)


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
    without_formula: int = 0  # of those that passed: only the laws were checked


class HuntRecord(Record):
    """A hunt of one strategy on one backend. `untried` names the features that its rounds did not reach."""

    ordinary: HuntTally = HuntTally()
    hostile: HuntTally = HuntTally()
    untried: list[str] = []
    failures: list[HuntFailure] = []


class Replied(Record):
    """One reply of a user's client: the weight that it stated, and the L2 norm of its update if it has one."""

    round: int
    client: int | str
    weight: float | None
    update: float | None


class Audit(Record):
    """The verdict on one run."""

    finding: Finding | None = None  # the first one
    later_findings: list[Finding] = []
    inconclusive: dict[int, str] = {}  # by round, why it could not be judged in full
    warnings: list[str] = []
    notes: list[str] = []
    error_over_bound: dict[int, float | None] = {}  # by round; above 1 fails
    seconds: float = 0.0
    clients: int | None = None  # how many replied in its rounds
    unchecked: list[Unchecked] = []  # beside the inconclusive rounds, and the `checks` that were not made
    checks: list[Verdict] = []  # of a user's clients, metrics and privacy mods
    is_built_in: bool = False  # the framework's own code aggregated
    backend: str | None = None  # of an app: the backend and the strategy whose known findings apply to that code
    strategy: str | None = None
    has_no_formula: bool = False  # the federation is of a kind that no definition describes, such as trees or queries
    rounds_replayed: int = 0  # for the laws
    laws: str | None = None  # the server has an algorithm of its own, and this was checked in place of a formula
    understood: str | None = None  # the federation that was recovered from a plain script, in one line
    turns: dict[str, int] = {}  # how many rounds each of a user's clients replied in
    replies: list[Replied] = []  # of a user's clients, in the first rounds
    mechanisms: list[Mechanism] = []  # of privacy, as they were measured
    hunt: HuntRecord | None = None  # of synthetic rounds, in place of findings

    @property
    def findings(self) -> list[Finding]:
        """All of them, in order."""
        return [self.finding, *self.later_findings] if self.finding else []

    @property
    def findings_with_checks(self) -> list[Finding]:
        """Those of the rounds, and then those of the `checks`."""
        return [*self.findings, *(check.finding for check in self.checks if check.finding)]

    @property
    def first_findings(self) -> list[Finding]:
        """The first of each cause among those."""
        return list({finding.cause: finding for finding in reversed(self.findings_with_checks)}.values())

    def add(self, finding: Finding) -> None:
        """Append a finding."""
        if self.finding is None:
            self.finding = finding
        else:
            self.later_findings = [*self.later_findings, finding]
