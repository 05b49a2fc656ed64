"""The JSON reports."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from fltest.records.cells import CellRecord
from fltest.records.findings import Unchecked
from fltest.records.stored import FORMAT_VERSION, Record, read_stored

PAGES = (".html", ".csv", ".junit.xml", ".summary.csv")  # the suffixes of what is rendered from them
KINDS = ("run", "differential", "determinism", "metamorphic", "hunt")  # of a config's or a hunt's reports
Status = Literal["PASS", "FAIL", "SKIP", "XFAIL", "XPASS", "INCONCLUSIVE"]
REPRODUCER_KEYS = ("reproducer", "bug_report")  # in an outcome's evidence
TRACE_ENGINE = "trace"  # of a run that was recorded elsewhere, and only audited here


class RunResult(CellRecord):
    """A cell's record, with what the plan knows about it."""

    run_name: str
    logical_key: str
    engine: str
    aggregation: str
    implementation: str | None = None
    num_classes: int
    folder: str


class Outcome(Record):
    """One check's verdict. `evidence` always holds `run_ids`, and for a failure its `cause`."""

    test_type: Literal["differential", "metamorphic", "audit", "app"]
    name: str
    status: Status
    detail: str
    evidence: dict[str, Any]
    warnings: list[str] = []


class Cause(Record):
    """Failures that fail in the same way, and the knob values that all of them have."""

    cause: str
    run_name: str
    outcomes: list[int]  # places in the report's outcomes
    common: dict[str, Any]


class Pitfall(Record):
    """Something that the experiment cannot show, and YAML that fixes it."""

    id: str
    severity: Literal["high", "medium", "low"]
    message: str
    fragment: str  # YAML whose top-level keys replace the config's


class Coverage(Record):
    """How much a verdict rests on, and what it leaves open."""

    rounds: int
    rounds_judged: int
    clients: int | None  # the most in one run
    unchecked: list[Unchecked]


class Report(Record):
    """One check's outcomes, with the runs that it read."""

    title: str
    timestamp: str
    format_version: int = FORMAT_VERSION
    kind: str
    experiment: str  # a digest of the config, its cells and the reporting code
    config: str | None = None  # its file, from the working folder
    command: str | None = None  # that made the report, if no config did
    summary: dict[str, int]
    mode: str | None = None
    metric: str | None = None
    tolerance: float | None = None
    outcomes: list[Outcome]
    causes: list[Cause] = []
    pitfalls: list[Pitfall] = []
    runs: list[RunResult]
    coverage: Coverage | None = None
    checksum: str | None = None

    def reproducer_files(self) -> list[Path]:
        """Return the reproducers and the bug reports that its outcomes name."""
        return [Path(one.evidence[key]) for one in self.outcomes for key in REPRODUCER_KEYS if key in one.evidence]


def now() -> str:
    """A report's timestamp."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def summarise(outcomes: list[Outcome]) -> dict[str, int]:
    """How many outcomes have each status."""
    return {"PASS": 0, "FAIL": 0, "SKIP": 0, **Counter(outcome.status for outcome in outcomes)}


def read_report(path: str | Path) -> Report:
    """Open a stored JSON report."""
    return read_stored(Report, path)
