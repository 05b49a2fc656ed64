"""`shrink`."""

import shlex
from argparse import Namespace
from dataclasses import replace

import yaml

from fltest._base.errors import ConfigError
from fltest.commands.check import options_of, plan_of
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.invoke import train
from fltest.reporting.overview import printable
from fltest.reporting.terminal import make_console, say
from fltest.shrinking.reproducers import SHRUNK_GROUP, reproduce
from fltest.shrinking.search import Shrinker, distinct_failures


def shrink(arguments: Namespace) -> int:
    """Write a minimal config and a reproducer for each distinct failure."""
    plan, console, options = plan_of(arguments, "diff"), make_console(), options_of(arguments)
    config = plan.config
    if all(run.app for run in config.runs):
        raise ConfigError(arguments.config, "runs: an app cannot be shrunk, as its data and model are its own")
    if problems := [*plan.missing_packages(), *plan.missing_metrics()]:
        raise ConfigError(arguments.config, *problems)
    train(plan, plan.cells_for(*plan.kinds), options, verbose=arguments.verbose)
    failures = list(distinct_failures(plan))
    if not failures:
        say(
            console,
            "nothing fails that can be shrunk"
            if any(run.app for run in config.runs)
            else "nothing fails, so there is nothing to shrink",
        )
    for number, (failure, case) in enumerate(failures, start=1):
        say(
            console,
            f"\nshrinking {number} of {len(failures)}: {failure.name}\n{failure.detail.splitlines()[0]}",
            "bold",
        )
        shrinker = Shrinker(plan, failure, arguments.budget, replace(options, fresh=False), verbose=arguments.verbose)
        smallest = shrinker.shrink(case)
        file = plan.reports.free_path(f"{plan.stem}_shrunk_{number}", ".yaml")
        runs = [Assessor(plan).result(cell) for cell in plan.grid if cell.spec.run_id in failure.evidence["run_ids"]]
        versions = sorted({f"{name} {version}" for run in runs for name, version in run.versions.items()})
        notes = [*printable(shrinker.failure.detail).splitlines(), f"with {', '.join(versions)}"]
        data = smallest.standalone(file.stem, config._base_dir, file.parent)
        text = "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
        plan.reports.write(file, text, SHRUNK_GROUP)
        say(console, text.rstrip())
        spent = "; the budget ran out, so it may shrink further" if shrinker.is_spent else ""
        say(console, f"{shrinker.tried} candidates{spent}. Reproduce it with: fltest diff {shlex.quote(str(file))}")
        cached = replace(options, fresh=False)
        say(console, reproduce(plan, smallest, shrinker.failure, file.stem[-100:], cached, verbose=arguments.verbose))
    return 0
