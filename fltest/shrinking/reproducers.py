"""From minimal configs to reproducers: each is trained with its trace kept, and a hunt's cell shrinks that."""

import shlex
from pathlib import Path

from fltest.config.hunts import Hunt
from fltest.config.loading import config_from_data
from fltest.config.spec import as_hunt
from fltest.pipeline.assessor import Assessor
from fltest.pipeline.invoke import Options, train
from fltest.pipeline.plan import Plan
from fltest.records.cells import TRACE_FOLDER
from fltest.records.reports import Outcome
from fltest.reporting.reproducers import FOLDER, write_reproducers
from fltest.shrinking.case import Case
from fltest.testing.hunts import hunt_outcomes

SHRUNK_GROUP = "shrunk"


def reproduce(plan: Plan, case: Case, failure: Outcome, name: str, options: Options, *, verbose: bool = False) -> str:
    """Write the reproducer of a failed audit, named after `name`. Returns a line that says where, or why not."""
    if failure.test_type != "audit":
        return "no reproducer: only a failed audit has one round to show"
    config = config_from_data(case.data(), plan.config._source)
    (trained,) = Plan(config, "run", keep_trace=True).grid
    train(plan, [trained], options, verbose=verbose, quiet=True)
    hunt = Hunt(rounds=trained.spec.num_rounds, trace=str(Path(trained.folder, TRACE_FOLDER).absolute()))
    hunting = Plan(config, "hunt", specs=[as_hunt(trained.spec, hunt)])
    if problems := hunting.missing_packages():
        return f"no reproducer: {problems[0].removeprefix('runs: ')}"
    train(plan, hunting.grid, options, verbose=verbose, quiet=True)
    run = Assessor(hunting).result(hunting.grid[0])
    if run.error:
        return f"no reproducer: {run.error}"
    (outcome,) = (
        one for one in hunt_outcomes([run], str(Path(plan.stem).parent / FOLDER / name)) if one.status == "FAIL"
    )
    causes = [one.evidence["cause"].partition(":")[0] for one in (outcome, failure)]
    if causes[0] != causes[1]:
        return f"no reproducer: played again, its rounds fail in another way ({outcome.evidence['cause']})"
    if "reproducer" not in outcome.evidence:
        return next(line for line in outcome.detail.splitlines() if line.startswith("no reproducer"))
    write_reproducers([outcome], [run], plan.reports, SHRUNK_GROUP)
    return f"With the framework alone: {shlex.join(['python', outcome.evidence['reproducer']])}"
