"""Running a config from Python."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fltest._base.errors import CANNOT_RUN, ConfigError, FLTestError
from fltest.config.loading import config_from_data, load_config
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
    config: str | Path | Mapping[str, Any],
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
    if isinstance(config, Mapping):  # as if it were a file in the working folder
        plain = json.loads(json.dumps(dict(config), default=_plain))
        plan = Plan(config_from_data(plain, Path("config")), command, output)
    else:
        plan = Plan(load_config(config), command, output)
    plan.check_runnable()
    if run_snakemake(Request(plan, quiet=True), Options(cores=cores, fresh=fresh)) == CANNOT_RUN:
        runs = map(Judge(plan).result, plan.cells_for(*plan.kinds))
        reason = next((run.error for run in runs if run.cannot_run), "the reason is on standard error")
        raise FLTestError(f"{plan.config._source} could not run; {reason}")
    overview = Judge(plan).overview(*plan.kinds)
    return Result(overview.outcomes, list(overview.runs.values()), strict)


def _plain(value: Any) -> Any:
    """What a program may put in a config: a path, a range, a NumPy number or array."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range) or hasattr(value, "tolist"):
        return list(value) if isinstance(value, range) else value.tolist()
    raise ConfigError(Path("config"), f"it can hold no {type(value).__name__}; name code as file.py:name")
