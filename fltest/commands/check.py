"""`diff`, `run` and `metamorphic`."""

import sys
from argparse import Namespace
from pathlib import Path

from fltest.config.loading import load_config
from fltest.pipeline.invoke import Options, run_snakemake
from fltest.pipeline.plan import Plan
from fltest.pipeline.request import Request
from fltest.records.cells import TRACE_FOLDER


def plan_of(arguments: Namespace, command: str) -> Plan:
    """Plan the command's config, and print its notices."""
    options = {name: getattr(arguments, name) for name in ("output", "keep_trace", "only") if name in arguments}
    plan = Plan(load_config(arguments.config), command, **options)
    for notice in plan.notices():
        print(notice, file=sys.stderr)
    return plan


def options_of(arguments: Namespace) -> Options:
    """The flags that are passed on to Snakemake."""
    return Options(cores=arguments.cores, fresh=arguments.fresh, profile=arguments.profile)


def check(arguments: Namespace) -> int:
    """Train what is not cached, and run the command's checks."""
    plan = plan_of(arguments, arguments.command)
    plan.check_runnable()
    status = run_snakemake(Request(plan, verbose=arguments.verbose, strict=arguments.strict), options_of(arguments))
    folders = (Path(cell.folder, TRACE_FOLDER) for cell in plan.cells_for(*plan.kinds) if cell.keep_trace)
    if traces := [folder for folder in folders if folder.exists()]:
        print(
            f"traces: {traces[0]}" + (f", and {len(traces) - 1} more in the other cells' folders" if traces[1:] else "")
        )
    return status
