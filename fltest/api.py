"""Running a config from Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fltest._base.errors import CANNOT_RUN, FLTestError
from fltest.config.loading import load_config
from fltest.pipeline.invoke import Options, run_snakemake
from fltest.pipeline.judge import Judge
from fltest.pipeline.plan import Plan
from fltest.pipeline.request import Request
from fltest.records.reports import Outcome, RunResult
from fltest.testing.verdict import passes


@dataclass(frozen=True)
class Result:
    """Every outcome and run of one call of `run`."""

    outcomes: list[Outcome]
    runs: list[RunResult]
    strict: bool = False

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes whose status is FAIL."""
        return [outcome for outcome in self.outcomes if outcome.status == "FAIL"]

    @property
    def passed(self) -> bool:
        """Whether the command would have exited 0."""
        return passes(self.outcomes, strict=self.strict)


def run(
    config: str | Path,
    *,
    command: Literal["all", "run", "diff", "metamorphic"] = "all",
    output: str | Path = "reports",
    cores: int | None = None,
    fresh: bool = False,
    strict: bool = False,
) -> Result:
    """Run a config in the working folder, as the command would; "all" is whichever checks it names.

    A failed check or cell is in the result. FLTestError is raised when nothing could run.
    """
    if command not in ("all", "run", "diff", "metamorphic"):
        raise ValueError(f"unknown command {command!r}")
    plan = Plan(load_config(config), command, output)
    plan.check_runnable()
    if run_snakemake(Request(plan, quiet=True), Options(cores=cores, fresh=fresh)) == CANNOT_RUN:
        raise FLTestError(f"{config} could not run; the reason is on standard error")
    overview = Judge(plan).overview(*plan.kinds)
    return Result(overview.outcomes, list(overview.runs.values()), strict)
