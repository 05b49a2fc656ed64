"""Several JSON reports of one experiment as one view, which every format renders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fltest.config.labels import Params, show
from fltest.config.project import acceptance_of
from fltest.defenses.masking import ROUNDING, UNMASKED_SUM
from fltest.records.reports import Coverage, Outcome, Report, RunResult, summarise
from fltest.reporting.advice import advice_on, replay_command, reproducer_command
from fltest.testing.causes import group_causes
from fltest.testing.coverage import coverage_of
from fltest.testing.expected import causes_to_accept
from fltest.testing.seeds import by_setting
from fltest.testing.verdict import check_name, verdict

MARKS = {"PASS": "✓", "FAIL": "✗", "SKIP": "–", "XFAIL": "≈", "XPASS": "!", "INCONCLUSIVE": "?"}
_LEADING = ["accuracy", "r2", "attack_success_rate", "loss"]
_INTERNAL = ("weights_digest", "gm_weight_sum", UNMASKED_SUM, ROUNDING)
_SEVERITY = ["SKIP", "PASS", "XPASS", "XFAIL", "INCONCLUSIVE", "FAIL"]


def printable(text: str) -> str:
    """Control characters would drive a terminal, and are not allowed in XML."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", "\ufffd", text)


def worst(statuses: Sequence[str]) -> str:
    """The most severe of these statuses."""
    return max(statuses, key=_SEVERITY.index, default="SKIP")


def scope_of(common: Params) -> str:
    """Return in words the settings that set some failures apart. It is empty if there are none."""
    scope = ", ".join(f"{name} {show(value)}" for name, value in common.items())
    return scope and f"only with {scope}"


@dataclass(frozen=True)
class Failure:
    """The outcomes that share a cause."""

    outcomes: list[Outcome]
    scope: str
    advice: str
    reproducer: str | None  # a command
    replay: str | None  # another
    acceptance: str = ""  # the lines of a pyproject.toml that accept it

    def steps(self) -> list[str]:
        """Return the lines that say what to do about it."""
        steps = {"next": self.advice, "reproducer": self.reproducer, "replay": self.replay}
        lines = [f"{name}: {step}" for name, step in steps.items() if step]
        pasted = [f"    {line}" for line in self.acceptance.splitlines()]
        return [*lines, "to accept it, add this to pyproject.toml:", *pasted] if pasted else lines

    @property
    def is_known(self) -> bool:
        """Whether all of them are among the findings that FLTest ships."""
        return all("known" in outcome.evidence for outcome in self.outcomes)


class Overview:
    """The runs and outcomes of some reports, each once, and their verdict."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.reports = reports
        self.runs: dict[str, RunResult] = {}
        outcomes: dict[tuple[object, ...], Outcome] = {}
        for report in reports:
            for run in report.runs:
                self.runs.setdefault(run.run_id, run)
            for outcome in report.outcomes:
                # A cell's audit stands in several reports, under labels that may differ.
                is_of_cell = outcome.test_type in ("audit", "app") and report.kind != "hunt"
                what = outcome.status, *map(outcome.evidence.get, ("check", "cause"))
                name = what if is_of_cell and outcome.status != "XPASS" else (outcome.name, outcome.detail)
                outcomes.setdefault((check_name(outcome), name, *outcome.evidence["run_ids"]), outcome)
        self._reports = {id(outcome): report for report in reports for outcome in report.outcomes}
        self.outcomes = list(outcomes.values())
        self.summary = summarise(self.outcomes)
        self.verdict = verdict(self.outcomes)

    @cached_property
    def understood(self) -> list[str]:
        """What FLTest made of each plain script, with which its report begins."""
        lines = (
            f"{run.run_name}: {run.audit.understood}"
            for run in self.runs.values()
            if run.audit and run.audit.understood
        )
        return list(dict.fromkeys(lines))

    @cached_property
    def coverage(self) -> Coverage:
        """What the verdict rests on, and what it leaves open."""
        return coverage_of(self.outcomes, list(self.runs.values()))

    @cached_property
    def audits(self) -> dict[str, Outcome]:
        """Each run's audit, by run_id. Of a hunt's several, the worst."""
        return {
            outcome.evidence["run_ids"][0]: outcome
            for outcome in sorted(self.outcomes, key=lambda outcome: _SEVERITY.index(outcome.status))
            if outcome.test_type == "audit" and outcome.status != "XPASS"
        }

    @cached_property
    def app_checks(self) -> dict[str, list[Outcome]]:
        """The checks of each run's app, by run_id."""
        grouped: dict[str, list[Outcome]] = {run_id: [] for run_id in self.runs}
        for outcome in self.by_check.get("app", []):
            grouped[outcome.evidence["run_ids"][0]].append(outcome)
        return grouped

    @cached_property
    def settings(self) -> dict[str, list[RunResult]]:
        """The seeds of each setting."""
        return by_setting(self.runs.values())

    @cached_property
    def metrics(self) -> list[str]:
        """The final metrics worth a column, the task's own first."""
        found = dict.fromkeys(name for run in self.runs.values() for name in run.final if name not in _INTERNAL)
        return sorted(found, key=lambda name: _LEADING.index(name) if name in _LEADING else len(_LEADING))

    def status_of(self, run_id: str) -> str:
        """The worst of a run's audit and its app's checks."""
        audit = [self.audits[run_id]] if run_id in self.audits else []
        return worst([outcome.status for outcome in (*audit, *self.app_checks[run_id])])

    @cached_property
    def by_check(self) -> dict[str, list[Outcome]]:
        """The outcomes of each check."""
        grouped = defaultdict(list)
        for outcome in self.outcomes:
            grouped[check_name(outcome)].append(outcome)
        return dict(grouped)

    @cached_property
    def failures(self) -> list[Failure]:
        """The audit's diagnoses come last, and of those the unknown ones, where a reader of a terminal looks first."""
        failures = []
        for cause in group_causes(self.outcomes, list(self.runs.values())):
            outcomes = [self.outcomes[place] for place in cause.outcomes]
            failures.append(self.failure_of(outcomes, cause.common))
        return sorted(failures, key=lambda failure: (failure.outcomes[0].test_type == "audit", not failure.is_known))

    def failure_of(self, outcomes: list[Outcome], common: Params) -> Failure:
        """These outcomes, which share a cause and these settings, with advice on the first."""
        first, runs = outcomes[0], self.runs_of(outcomes[0])
        reproducer = reproducer_command(first, self.report_of(first), runs)
        causes = causes_to_accept(first, runs[0]) if self.report_of(first).kind == "audit" else []
        advice, replay = advice_on(first, runs), replay_command(first, runs)
        return Failure(outcomes, scope_of(common), advice, reproducer, replay, acceptance_of(causes))

    def runs_of(self, outcome: Outcome) -> list[RunResult]:
        """Those that it judges."""
        return [self.runs[run_id] for run_id in outcome.evidence["run_ids"]]

    def report_of(self, outcome: Outcome) -> Report:
        """The first that has it."""
        return self._reports[id(outcome)]
