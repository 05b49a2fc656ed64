"""The findings that FLTest ships, so that a user's own new failure stands out among them."""

import functools
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from fltest._base.model import Model
from fltest.records.findings import Finding
from fltest.records.reports import Outcome, RunResult

KNOWN_FILE = Path(__file__).parents[1] / "bundled" / "findings.toml"
_BLURRING = {"float16", "bfloat16", "float64", "tiny", "outlier"}


class Known(Model):
    """An entry of that file."""

    id: str
    release: str
    frameworks: list[str]
    strategies: list[str]
    causes: list[str] = []
    needs: list[str] = []
    errors: list[str] = []
    is_hunted: bool = True
    where: str
    effect: str
    verdict: Literal["bug", "hazard", "convention"]

    @property
    def line(self) -> str:
        """As a report says it."""
        return f"known in {self.release} ({self.id}, a {self.verdict}): {self.effect}"


@functools.cache
def known_findings() -> dict[str, Known]:
    """All of them, by id."""
    return {key: Known(id=key, **entry) for key, entry in tomllib.loads(KNOWN_FILE.read_text("utf-8")).items()}


def strategy_name(run: RunResult) -> str:
    """Without its parameters."""
    strategy = run.params.get("strategy", "")
    return strategy if isinstance(strategy, str) else strategy["name"]


def find_known(
    run: RunResult,
    finding: Finding | None,
    error: str | None = None,
    needs: Collection[str] = (),
    beside: str | None = None,
) -> Known | None:
    """The entry for a finding or an error of the framework's own class. `needs` are those of a vague failure.

    `beside` is the cause that it has without them, which some features only blur.
    """
    for known in known_findings().values() if run.aggregation == "built-in" else ():
        if run.framework in known.frameworks and strategy_name(run) in known.strategies:
            is_named = finding and (finding.reproduced or finding.stage == "training") and finding.cause in known.causes
            is_raised = any(re.search(pattern, error or "", re.DOTALL) for pattern in known.errors)
            is_blurred = beside in known.causes and not _BLURRING.isdisjoint(needs)
            if is_named or is_raised or is_blurred or set(needs) & set(known.needs):
                return known
    return None


def label_known(outcome: Outcome, run: RunResult) -> None:
    """Add to a cell's failed audit which findings it shows. It is `known` only if they cover all that is wrong."""
    found = [find_known(run, finding) for finding in (run.audit.findings if run.audit else [])]
    found += [find_known(run, None, run.error)] if run.error else []
    entries = {known.id: known for known in found if known}
    outcome.detail += "".join(f"\n{known.line}" for known in entries.values())
    if found and all(found):
        outcome.evidence["known"] = list(entries)
