"""What the Snakefile is asked to do: by the `fltest` command, or by Snakemake's own options."""

import json
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fltest.config.loading import config_from_data
from fltest.config.yamlfile import read_yaml
from fltest.pipeline.plan import Cell, Plan

REQUEST_VARIABLE = "FLTEST_REQUEST"
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the workflow inside the package; a checkout has it at the top.
WORKFLOW = _PACKAGE / "_workflow" if (_PACKAGE / "_workflow").is_dir() else _PACKAGE.parent
DEFAULT_CONFIG = WORKFLOW / "config" / "config.yaml"


@dataclass(frozen=True)
class Request:
    """With `only_cells`, these are trained and nothing is reported."""

    plan: Plan
    only_cells: list[Cell] = field(default_factory=list)
    quiet: bool = False
    verbose: bool = False
    strict: bool = False  # an inconclusive outcome exits 1
    # Set only when the command started Snakemake:
    messages_fd: int | None = None  # the command's own stderr
    verdict_file: Path | None = None  # made on reaching a verdict, as exit status 1 alone may also be a crash

    @property
    def has_terminal_alone(self) -> bool:
        """Whether Snakemake's own output goes to a log, so that a progress bar is not torn by it."""
        return self.messages_fd is not None and not self.verbose


def read_request(config_files: list[Path], overrides: dict[str, Any]) -> Request:
    """The command's request, or one made of Snakemake's `--configfile` and `--config`."""
    if path := os.environ.pop(REQUEST_VARIABLE, None):
        return pickle.loads(Path(path).read_bytes())  # written a moment ago by the command, in a private folder
    # Snakemake itself cannot open a UTF-16 --configfile, so `--config file=…` names one too.
    overrides = json.loads(json.dumps(overrides))
    files = [Path(str(overrides.pop("file")))] if "file" in overrides else config_files or [DEFAULT_CONFIG]
    data: dict[str, Any] = {}
    problems: list[str] = []
    for file in files:
        content, duplicates = read_yaml(file)
        data |= content
        problems += duplicates
    plan = Plan(config_from_data(data | overrides, files[-1], problems), "all")
    plan.check_runnable()
    return Request(plan)
