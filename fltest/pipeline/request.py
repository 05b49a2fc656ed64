"""What the Snakefile is asked to do: by the `fltest` command, or by Snakemake's own options."""

import json
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fltest._base.errors import FLTestError
from fltest.config.loading import config_from_data
from fltest.config.yamlfile import read_yaml
from fltest.pipeline.fingerprint import Fingerprints
from fltest.pipeline.places import DEFAULT_CONFIG
from fltest.pipeline.plan import Cell, Plan

REQUEST_VARIABLE = "FLTEST_REQUEST"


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


def read_request(config_files: list[Path], overrides: dict[str, Any], *, uses_conda: bool = False) -> Request:
    """The command's request, or one made of Snakemake's `--configfile` and `--config`."""
    if path := os.environ.pop(REQUEST_VARIABLE, None):
        if uses_conda:
            raise FLTestError("conda environments need `snakemake --sdm conda`; for `fltest`, use `fltest install`")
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
    config = config_from_data(data | overrides, files[-1], problems)
    plan = Plan(config, "all", fingerprints=Fingerprints(config._source, uses_conda=uses_conda))
    plan.check_runnable()
    return Request(plan)
