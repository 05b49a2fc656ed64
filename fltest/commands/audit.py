"""`audit`: judge a user's own app, or a trace that a Recorder or `--keep-trace` wrote."""

import shlex
import sys
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import Any

from fltest._base.errors import FLTestError
from fltest.pipeline.auditing import AuditRequest, run_audit
from fltest.reporting.terminal import make_console, print_overview
from fltest.testing.verdict import passes


def audit(arguments: Namespace) -> int:
    """Write the report and the pages, and print the verdict."""
    given: dict[str, Any] = {field.name: getattr(arguments, field.name) for field in fields(AuditRequest)}
    given["run_config"] = _run_config(arguments.run_config or [])
    overview, page = run_audit(AuditRequest(**given), partial(print, file=sys.stderr))
    print_overview(make_console(), overview, page)
    return 0 if passes(overview.outcomes, strict=arguments.strict) else 1


def _run_config(texts: list[str]) -> dict[str, str]:
    """As `flwr run` takes it: key=value, parted by spaces, with quotes around a text that has some."""
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise FLTestError(f"--run-config: {error}") from None
    if wrong := [word for word in words if "=" not in word.lstrip("=")]:
        raise FLTestError(f"--run-config: write key=value with no space around the =, not '{wrong[0]}'")
    return {key: value for key, _, value in (word.partition("=") for word in words)}
