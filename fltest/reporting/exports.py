"""JUnit XML, and CSV files of the rounds and of the settings."""

import csv
import io
import math
from typing import Any

from junitparser import Failure, JUnitXml, Skipped, TestCase, TestSuite

from fltest.config.labels import show
from fltest.reporting.overview import Overview, printable
from fltest.testing.seeds import finished, setting_of, spreads


def junit_xml(name: str, overview: Overview) -> bytes:
    """A suite for each check, and a case for each outcome."""
    document = JUnitXml(printable(name))
    for check, outcomes in overview.by_check.items():
        cases = []
        for outcome in outcomes:
            case = TestCase(printable(outcome.name), classname=printable(f"{name}.{check}"))
            detail = printable("\n".join([outcome.detail, *(f"warning: {text}" for text in outcome.warnings)]))
            if kind := {"FAIL": Failure, "SKIP": Skipped, "XFAIL": Skipped, "INCONCLUSIVE": Skipped}.get(
                outcome.status
            ):
                result = kind(detail.partition("\n")[0], outcome.status)
                result.text = detail
                case.result = [result]
            else:
                case.system_out = detail
            cases.append(case)
        suite = TestSuite(check)
        suite.add_testcases(cases)
        document.add_testsuite(suite)
    document.update_statistics()
    return document.tostring()


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str | list | dict):
        return value
    text = show(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def tidy_csv(overview: Overview) -> bytes:
    """A row for each run and round. A run that finished no round keeps one row."""
    rows = []
    for run in overview.runs.values():
        facts = run.model_dump(include={"run_id", "run_name", "framework", "aggregation", "status"})
        facts = {key: _as_text(value) for key, value in (facts | run.params | {"engine": run.engine}).items()}
        ratios = run.audit.error_over_bound if run.audit else {}
        rows += [
            {**facts, "round": round, **metrics, "audit_error_over_bound": ratios.get(round)}
            for round, metrics in run.history.items()
        ] or [facts]
    return _csv(rows)


def summary_csv(overview: Overview) -> bytes:
    """A row for each setting, with the mean and the deviation of each final metric across its seeds."""
    rows = []
    for runs in overview.settings.values():
        facts = {"run_name": runs[0].run_name, "framework": runs[0].framework, **setting_of(runs[0])}
        row = {key: _as_text(value) for key, value in facts.items()} | {
            "seeds": len(runs),
            "finished": len(finished(runs)),
        }
        for name, (mean, deviation) in spreads(runs).items():
            row |= {_as_text(f"{name}_mean"): mean, _as_text(f"{name}_sd"): deviation}
        rows.append(row)
    return _csv(rows)


def _csv(rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({name: one for name, one in row.items() if not (isinstance(one, float) and math.isnan(one))})
    return text.getvalue().encode("utf-8-sig")  # the BOM makes Excel read UTF-8
