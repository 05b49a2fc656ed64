"""One self-contained HTML page. Charts are drawn when their section opens, so it stays quick at any size."""

import base64
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from plotly.offline import get_plotlyjs

from fltest.config.labels import Labeller, show, varying_knobs
from fltest.records.cells import LOG_FILE, RECONSTRUCTION_FILE
from fltest.records.reports import Outcome, RunResult, summarise
from fltest.reporting.overview import MARKS, Overview, worst
from fltest.testing.verdict import check_name


@dataclass
class Group:
    """A row of the grid: one config on every framework."""

    label: str
    runs: list[RunResult] = field(default_factory=list)
    parity: Outcome | None = None
    status: str = "SKIP"

    @property
    def metrics(self) -> list[str]:
        """Those that have a curve. A trace has none, and an app those that it reports."""
        rounds = [metrics for run in self.runs for metrics in run.history.values()]
        return [name for name in ("accuracy", "loss") if any(name in metrics for metrics in rounds)]


def html_page(name: str, overview: Overview, folder: Path) -> str:
    """`folder` is where the page will lie; links to logs are relative to it."""
    runs = list(overview.runs.values())
    statuses = _cell_statuses(overview)
    varying = varying_knobs([run.params for run in runs])
    results = {os.path.relpath(parent, folder): parent for parent in {Path(run.folder).parent for run in runs}}
    links = {parent: quote(Path(relative).as_posix()) for relative, parent in results.items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fltest.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        name=name,
        overview=overview,
        marks=MARKS,
        check_name=check_name,
        summarise=summarise,
        show=show,
        statuses=statuses,
        remarked=[o for o in overview.audits.values() if o.status == "PASS" and (o.warnings or "notes" in o.evidence)],
        groups=_groups(overview, statuses),
        columns=list(dict.fromkeys(run.run_name for run in runs)),
        shared={key: value for run in runs for key, value in run.params.items() if key not in varying},
        versions=_versions(runs),
        pitfalls=[pitfall for report in overview.reports for pitfall in report.pitfalls],
        pictures=_pictures(runs),
        curves={run.run_id: _curves(run) for run in runs},
        log_link=lambda run: f"{links[Path(run.folder).parent]}/{Path(run.folder).name}/{LOG_FILE}",
        plotly=get_plotlyjs(),
    )


def _cell_statuses(overview: Overview) -> dict[str, str]:
    """The worst of the checks that are about that cell alone."""
    found = defaultdict(list)
    for outcome in overview.by_check.get("determinism", []):
        found[outcome.evidence["run_ids"][0]].append(outcome.status)
    return {run_id: worst([overview.status_of(run_id), *found[run_id]]) for run_id in overview.runs}


def _groups(overview: Overview, statuses: dict[str, str]) -> list[Group]:
    label = Labeller(run.params for run in overview.runs.values())
    groups: dict[str, Group] = {}
    for run in overview.runs.values():
        groups.setdefault(run.logical_key, Group(label(run.params))).runs.append(run)
    for outcome in overview.by_check.get("differential", []):
        groups[overview.runs[outcome.evidence["run_ids"][0]].logical_key].parity = outcome
    for group in groups.values():
        group.status = worst(
            [statuses[run.run_id] for run in group.runs] + [group.parity.status if group.parity else "SKIP"]
        )
    return sorted(groups.values(), key=lambda group: (group.status != "FAIL", group.status != "INCONCLUSIVE"))


def _versions(runs: list[RunResult]) -> dict[str, dict[str, Any]]:
    by_name: dict[str, dict[str, Any]] = {}
    for run in runs:
        entry = by_name.setdefault(run.run_name, {"engine": run.engine, "versions": {}, "cells": 0, "seconds": 0})
        entry["versions"] |= run.versions
        entry["cells"] += 1
        entry["seconds"] += run.duration_seconds
    return by_name


def _pictures(runs: list[RunResult]) -> dict[str, str]:
    files = {run.run_id: Path(run.folder, RECONSTRUCTION_FILE) for run in runs if "reconstruction_mse" in run.final}
    return {run_id: base64.b64encode(file.read_bytes()).decode() for run_id, file in files.items() if file.exists()}


def _curves(run: RunResult) -> dict[str, Any]:
    audit = run.audit
    finding = audit.finding if audit else None
    return {
        "name": run.run_name,
        "rounds": list(run.history),
        **{metric: [metrics.get(metric) for metrics in run.history.values()] for metric in ("accuracy", "loss")},
        "errors": audit.error_over_bound if audit and finding else None,
        "clients": finding.clients if finding else None,
        "expected": finding.expected_weights if finding else None,
        "found": finding.found_weights if finding else None,
    }
