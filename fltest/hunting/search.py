"""Running scenarios until the rounds are spent, and sorting their failures into distinct ones."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fltest.config.hunts import HOSTILE
from fltest.config.spec import RunSpec, aggregation_source
from fltest.hunting.drafts import Draft, features_for, generate
from fltest.hunting.scenarios import build_scenario
from fltest.hunting.trial import Symptom, Trial, run_trial
from fltest.records.findings import HuntRecord, HuntTally

Features = frozenset[str]


class Example(NamedTuple):
    """A trial, and the symptom that it stands for."""

    trial: Trial
    symptom: Symptom

    @property
    def rank(self) -> tuple[bool, int, int, int]:
        """The lowest rank is shrunk. After an earlier failure, a reproducer would expect a wrong model."""
        symptoms, scenario = self.trial.symptoms, self.trial.scenario
        return symptoms[0].round < self.symptom.round, self.symptom.round, len(symptoms), scenario.num_clients


@dataclass
class Group:
    """The failures that seem to be of one fault. `beside` is a cause that its first example has without its needs."""

    needs: Features
    beside: str | None = None
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Example] = field(default_factory=dict)

    def add(self, example: Example, *, may_stand_for_it: bool) -> None:
        """Count one more."""
        cause = example.symptom.cause
        self.counts[cause] += 1
        if may_stand_for_it and (cause not in self.examples or example.rank < self.examples[cause].rank):
            self.examples[cause] = example

    @property
    def example(self) -> Example:
        """An example of its commonest cause, since a small model may fit another explanation by chance."""
        return max(self.examples.values(), key=lambda one: (self.counts[one.symptom.cause], not one.symptom.is_vague))


class Search:
    """One cell's hunt. `record` has the counts, and `warnings` what the adapter and the audit said of the server."""

    def __init__(self, spec: RunSpec, scratch: Path) -> None:
        assert spec.hunt is not None
        self._spec, self._scratch, self._budget = spec, scratch, spec.hunt.rounds
        self._groups: dict[tuple[Features, str], Group] = {}
        self.record = HuntRecord(untried=features_for(spec))
        self.warnings: dict[str, str] = {}  # one of each kind

    def run(self) -> list[Group]:
        """Search until the rounds are spent, and return the distinct failures."""
        generate(self._spec, self._examine)
        return list(self._distinct())

    def _trial(self, draft: Draft, features: Features) -> Trial:
        return run_trial(self._spec, self._scratch, build_scenario(self._spec, draft, features))

    def _examine(self, draft: Draft, features: Features) -> bool:
        # It would take seconds to show the same hang again. One that needs no feature ends the search.
        if hung := [needs for needs, part in self._groups if part == "hang" and needs <= features]:
            return frozenset() not in hung
        trial, record = self._trial(draft, features), self.record
        is_hostile = not features.isdisjoint(HOSTILE)
        refusal = self._refusal(trial, features) if is_hostile else trial.stop
        _count(record.hostile if is_hostile else record.ordinary, trial, refusal)
        record.untried = [name for name in record.untried if name not in features]
        if len(features) < 2 and not is_hostile and not features & {"float16", "bfloat16", "float64", "bool"}:
            self.warnings = {text.rpartition(" from ")[2]: text for text in trial.warnings} | self.warnings
        for symptom in trial.symptoms:
            if symptom.finding or not refusal:
                self._sort(draft, features, Example(trial, symptom))
        return record.ordinary.rounds + record.hostile.rounds < self._budget

    def _refusal(self, trial: Trial, features: Features) -> str | None:
        """An error is no silent wrong result. But a framework's robust rule must withstand a NaN, or name it."""
        spec, error = self._spec, trial.context.error
        if trial.hangs:
            return None
        must_withstand = spec.strategy.definition(spec.base_dir).is_robust and aggregation_source(spec) == "built-in"
        if (
            error
            and must_withstand
            and features in ({"nan"}, {"inf"})
            and not re.search(r"(?i)\b(nan|inf)\b|finite", error)
        ):
            return None
        return error or trial.refusal

    def _sort(self, draft: Draft, features: Features, example: Example) -> None:
        symptom, groups = example.symptom, self._groups
        within = sorted((key for key in groups if key[0] and key[0] <= features), key=lambda key: len(key[0]))
        keys = [] if symptom.is_vague and features else [(frozenset[str](), symptom.kind)]
        keys += [key for key in within if key[1] == symptom.part]
        if key := next((key for key in keys if key in groups), None):
            groups[key].add(example, may_stand_for_it=key[0] == features)
            return
        if symptom.is_vague and any(needs < features for needs, _ in within):
            return  # a feature that fails alone may fail in another way in a mix
        beside = None
        for feature in sorted(features):
            trial = self._trial(draft, features - {feature})
            if same := next((one for one in trial.symptoms if one.kind == symptom.kind), None):
                features, example = features - {feature}, Example(trial, same)
            elif earlier := [one for one in trial.symptoms if one.round <= symptom.round and one.finding]:
                beside = earlier[0].cause
        symptom = example.symptom
        if beside and symptom.is_vague and symptom.finding and symptom.round > 1:
            return  # the other fault has had its effect on the server's state
        key = features, symptom.part if features else symptom.kind
        groups.setdefault(key, Group(features, beside if features else None)).add(example, may_stand_for_it=True)

    def _distinct(self) -> Iterator[Group]:
        """A cause that names what was done is one failure, whatever brought it out."""
        named: dict[str, Group] = {}
        for group in sorted(self._groups.values(), key=lambda one: (not one.needs.isdisjoint(HOSTILE), len(one.needs))):
            symptom = group.example.symptom
            if symptom.is_vague or named.setdefault(symptom.cause, group) is group:
                yield group
            else:
                named[symptom.cause].counts[symptom.cause] += group.counts.total()


def _count(tally: HuntTally, trial: Trial, refusal: str | None) -> None:
    audit = trial.audit
    failed = {finding.round for finding in audit.findings}
    tally.rounds += len(trial.scenario.rounds)
    passed = len(audit.error_over_bound.keys() - audit.inconclusive.keys() - failed)
    by_laws_alone = len(trial.context.rounds) if audit.laws and not failed else 0
    tally.passed, tally.without_formula = tally.passed + passed + by_laws_alone, tally.without_formula + by_laws_alone
    tally.failed += len(failed) + bool(trial.context.error and not refusal)
    reasons = Counter(_in_general(reason) for round, reason in audit.inconclusive.items() if round not in failed)
    tally.unjudged = dict(reasons + Counter(tally.unjudged))
    if refusal:
        tally.refusals = dict(Counter([refusal]) + Counter(tally.refusals))


def _in_general(reason: str) -> str:
    return re.sub(r"(?<![\w.])\d[\d,]*", "N", reason).partition(", as in ")[0]
