"""All that the page shows, as plain data. Runs and outcomes refer to each other by their places."""

import base64
import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fltest.config.labels import Labeller, show, varying_knobs
from fltest.config.project import acceptance_of
from fltest.judging.outcomes import divergence
from fltest.records.cells import LOG_FILE, RECONSTRUCTION_FILE
from fltest.records.reports import TRACE_ENGINE, Outcome, RunResult
from fltest.reporting.advice import advice_on_divergence, replay_command, reproducer_command, rerun_command
from fltest.reporting.defenses import breach_of, defended_runs
from fltest.reporting.overview import MARKS, Overview, printable, worst
from fltest.reporting.problems import Case, Problem
from fltest.reporting.rules import WORDS, rule_of
from fltest.testing.expected import causes_to_accept
from fltest.testing.seeds import finished, setting_of, spreads
from fltest.testing.verdict import check_name

LOG_BYTES = 8000  # of a crashed cell: its tracebacks, and what was printed before them
Data = dict[str, Any]


def page_data(overview: Overview, problems: list[Problem], folder: Path) -> Data:
    """`folder` is where the page will lie; links to logs are relative to it."""
    runs = list(overview.runs.values())
    places = {run_id: place for place, run_id in enumerate(overview.runs)}
    numbers = {id(outcome): place for place, outcome in enumerate(overview.outcomes)}
    label, knobs = Labeller(run.params for run in runs), varying_knobs([run.params for run in runs])
    repeats = {one.evidence["run_ids"][0]: one.status for one in overview.by_check.get("determinism", [])}
    groups = {key: place for place, key in enumerate(dict.fromkeys(run.logical_key for run in runs))}
    outcomes = [_outcome(overview, outcome, places, label) for outcome in overview.outcomes]
    for outcome, blamed in (pair for problem in problems for pair in problem.consequences):
        outcomes[numbers[id(outcome)]]["blamed"] = [places[run_id] for run_id in blamed]
    return {
        "marks": MARKS,
        "words": WORDS,
        "metrics": overview.metrics,
        "knobs": knobs,
        "shared": _shared(runs, knobs),
        "versions": _versions(runs),
        "pitfalls": [pitfall.model_dump() for report in overview.reports for pitfall in report.pitfalls],
        "runs": [
            {
                "status": worst([overview.status_of(run.run_id), repeats.get(run.run_id, "SKIP")]),
                "label": label(run.params),
                "knobs": [show(run.params.get(name, "")) for name in knobs],
                "group": groups[run.logical_key],
                **_run(run, overview.metrics, folder),
            }
            for run in runs
        ],
        "settings": _settings(overview, places),
        "outcomes": outcomes,
        "problems": [
            {
                "id": problem.key,
                "title": problem.title,
                "isKnown": problem.is_known,
                "scope": problem.scope,
                "cases": [_case(overview, case, numbers) for case in problem.cases],
                "consequences": [numbers[id(outcome)] for outcome, _ in problem.consequences],
            }
            for problem in problems
        ],
        "defenses": [
            row._asdict()
            | {"run": places[row.run.run_id], "undefended": _short(row.undefended), "figure": _short(row.figure)}
            for row in defended_runs(runs)
        ],
    }


def _case(overview: Overview, case: Case, numbers: dict[int, int]) -> Data:
    report, runs = overview.report_of(case.outcome), overview.runs_of(case.outcome)
    can_be_accepted = report.kind == "audit" and causes_to_accept(case.outcome, runs[0])
    return {
        "outcome": numbers[id(case.outcome)],
        "line": case.part.detail.partition("\n")[0],
        "round": case.part.evidence.get("round"),
        "place": case.part.evidence.get("place"),
        "advice": case.advice,
        "reproducer": reproducer_command(case.outcome, report, runs),
        "replay": replay_command(case.part, runs),
        "acceptance": acceptance_of([case.part.evidence["cause"]]) if can_be_accepted else None,
    }


def _short(value: object, digits: int = 4) -> float | None:
    return float(f"{value:.{digits}g}") if isinstance(value, int | float) and math.isfinite(value) else None


def _outcome(overview: Overview, outcome: Outcome, places: dict[str, int], label: Labeller) -> Data:
    runs, evidence = overview.runs_of(outcome), outcome.evidence
    subject = (
        evidence.get("check") or evidence.get("relation") or ("inputs" in evidence and f"{evidence['inputs']} inputs")
    )
    names = ", ".join(dict.fromkeys(run.run_name for run in runs))
    command, ids = rerun_command(outcome, overview.report_of(outcome)) or "", " ".join(evidence["run_ids"])
    return {
        "check": check_name(outcome).replace("differential", "parity"),
        "status": outcome.status,
        "title": f"{names}: {label(runs[0].params)}" + (f" ({subject})" if subject else ""),
        "subject": subject or None,
        "rule": rule_of(outcome, runs),
        "detail": outcome.detail,
        "warnings": outcome.warnings,
        "hasNotes": "notes" in evidence,
        "round": evidence.get("round"),
        "runs": [places[run.run_id] for run in runs],
        "rerun": command.removesuffix(ids),  # the page adds the ids, which do not compress
        "takesIds": command.endswith(ids),
    }


def _run(run: RunResult, metrics: list[str], folder: Path) -> Data:
    data = {
        "id": run.run_id,
        "name": run.run_name,
        **run.model_dump(include={"framework", "engine", "aggregation", "implementation", "error"}, exclude_none=True),
        "seconds": round(run.duration_seconds, 1),
        "final": {name: _short(run.final[name]) for name in metrics if name in run.final},
        "rounds": list(run.history),
        "curves": {
            name: [_short(one[name]) if name in one else "" for one in run.history.values()]
            for name in metrics
            if any(name in one for one in run.history.values())
        },
        "diverged": (said := divergence(run)) and f"{said}; {advice_on_divergence(run)}",
        "breach": breach_of(run),
    }
    if run.audit and run.audit.replies:
        findings = run.audit.findings_with_checks
        data["replies"] = [[one.round, one.client, _short(one.weight, 9), one.update] for one in run.audit.replies]
        data["marks"] = [[one.round, one.client, one.cause.replace("_", " ")] for one in findings]
    if run.engine != TRACE_ENGINE:
        data["log"] = quote(Path(os.path.relpath(run.folder, folder), LOG_FILE).as_posix()).split(run.run_id)
    if run.audit and (finding := run.audit.finding):
        data["errors"] = [[round, _short(ratio)] for round, ratio in run.audit.error_over_bound.items()]
        if finding.expected_weights and finding.found_weights:
            clients = finding.clients or range(len(finding.found_weights))
            data["weights"] = list(zip(clients, finding.expected_weights, finding.found_weights, strict=True))
    with suppress(OSError):  # results/ may be gone
        if run.status != "success":
            data["logEnd"] = _end_of(Path(run.folder, LOG_FILE))
        elif "reconstruction_mse" in run.final:
            data["picture"] = base64.b64encode(Path(run.folder, RECONSTRUCTION_FILE).read_bytes()).decode()
    return data


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_BYTES))
        return printable(file.read().decode(errors="replace"))


def _settings(overview: Overview, places: dict[str, int]) -> list[Data]:
    label = Labeller(setting_of(runs[0]) for runs in overview.settings.values())
    return [
        {
            "label": f"{runs[0].run_name}: {label(setting_of(runs[0]))}",
            "runs": [places[run.run_id] for run in runs],
            "finished": len(finished(runs)),
            "spreads": {name: list(map(_short, one)) for name, one in spreads(runs).items()} if len(runs) > 1 else {},
        }
        for runs in overview.settings.values()
    ]


def _shared(runs: list[RunResult], varying: list[str]) -> dict[str, str]:
    """An empty list is left out: a robust rule that was written as a defense stands under `strategy`."""
    values = {(name, show(value)) for run in runs for name, value in run.params.items() if name not in varying}
    counts = Counter(name for name, _ in values)
    return {name: text for name, text in sorted(values) if counts[name] == 1 and text != "none"}


def _versions(runs: list[RunResult]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for run in runs:
        found.setdefault(run.run_name, {}).update(run.versions)
    return found
