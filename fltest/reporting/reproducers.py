"""A hunt's reproducers as files, each with the text of a bug report beside it."""

import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence

from fltest.config.choices import StrategyChoice
from fltest.config.hunts import BY_LAWS
from fltest.config.labels import show
from fltest.records.findings import HuntFailure
from fltest.records.reports import REPRODUCER_KEYS, Outcome, RunResult
from fltest.reporting.folder import ReportFolder
from fltest.reporting.overview import printable
from fltest.strategies import STRATEGIES
from fltest.testing.hunts import hunt_of, needs_in_words
from fltest.testing.known import Known, known_findings, strategy_name

FOLDER = "reproducers"
_EFFECTS = {
    "crash": "The server stops, so such a federation cannot train.",
    "health": "The global model holds values that are not finite, with no error, and every client then trains from it.",
    "buffers": "The global model's buffers are silently wrong, which shows in evaluation more than in training.",
    "aggregation": "The global model is silently not the algorithm's, so its guarantees do not hold.",
}


def write_reproducers(outcomes: Sequence[Outcome], runs: Sequence[RunResult], folder: ReportFolder, group: str) -> None:
    """Write the files that these outcomes name. If another file is in the way, the outcome gets a new name."""
    by_id = {run.run_id: run for run in runs}
    for outcome in outcomes:
        if "reproducer" not in outcome.evidence:
            continue
        run = by_id[outcome.evidence["run_ids"][0]]
        hunt = hunt_of(run)
        assert hunt
        failure = hunt.failures[outcome.evidence["failure"]]
        assert failure.reproducer
        notes = [_title(run, failure), f"Seen with {_versions(run)}. Exits 1 while the fault is there."]
        script = "".join(f"# {note}\n" for note in notes) + failure.reproducer.source
        text = "\n\n".join(_report(run, failure, outcome, script)) + "\n"
        for key, content in zip(REPRODUCER_KEYS, (script, text), strict=True):
            path = folder.free_path(*os.path.splitext(outcome.evidence[key]))  # noqa: PTH122
            folder.write(path, content, group)
            outcome.evidence[key] = str(path)


def _title(run: RunResult, failure: HuntFailure) -> str:
    what = failure.finding.message if failure.finding else str(failure.error)
    needs = f", with {needs_in_words(failure)}" if failure.needs else ""
    return " ".join(printable(f"{run.run_name}, {show(run.params['strategy'])}{needs}: {what}").split())


def _versions(run: RunResult) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.versions.items() if name != "hypothesis")


def _report(run: RunResult, failure: HuntFailure, outcome: Outcome, script: str) -> Iterator[str]:
    assert failure.reproducer
    known = [known_findings()[key] for key in outcome.evidence.get("known", [])]
    yield "# " + re.sub(r"[<*`\[\]\\]", r"\\\g<0>", _title(run, failure))
    yield f"## Versions\n\n{_versions(run)}"
    yield "## Definition"
    yield from _definition(run, failure)
    yield f"## Result\n\n    expected: {failure.reproducer.expected}\n    found:    {failure.reproducer.found}"
    yield f"## Effect on users\n\n{known[0].effect if known else _EFFECTS[failure.part]}"
    if known:
        yield from _root_cause(known[0], strategy_name(run))
    yield f"## To reproduce\n\n````python\n{script}````"


def _root_cause(known: Known, strategy: str) -> Iterator[str]:
    """Yield the section that names the framework's code, with what the framework itself says about it."""
    cause = known.root_cause
    yield f"## Root cause in {known.release} ({cause.verdict})"
    yield f"{cause.summary} {cause.documented}".strip()
    yield "\n".join(f"- `{place}`" for place in cause.code)
    if preview := known.preview_under(strategy):
        yield f"{preview.note} See <{preview.source}>."


def _definition(run: RunResult, failure: HuntFailure) -> Iterator[str]:
    """From the docstrings of the definition and of those that it extends. A module's names the paper."""
    choice = StrategyChoice.model_validate(failure.strategy)
    if run.params["strategy"] == BY_LAWS:
        yield "No formula was given. The result breaks a law that holds for any strategy."
    elif choice.name not in STRATEGIES:
        yield f"The formula `{choice.name}`."
    else:
        owners = [owner for owner in STRATEGIES[choice.name].__mro__ if owner in STRATEGIES.values()]
        for owner in owners:
            yield f"{sys.modules[owner.__module__].__doc__} {inspect.getdoc(owner)}"
        params = ", ".join(f"{key} = {value}" for key, value in choice.params.items())
        yield "x is the global model, Δ the example-weighted mean update, n the number of clients and f of faulty ones."
        yield from [f"Here {params}."] if params else []
