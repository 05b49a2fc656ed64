"""Shrinking a failing scenario: Hypothesis looks for the least part of it that fails in the same way."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from fltest._base.arrays import Weights
from fltest._base.rounds import Layout
from fltest.config.choices import StrategyChoice
from fltest.config.spec import RunSpec
from fltest.hunting.drafts import NOISE_PARAMS, SETTINGS
from fltest.hunting.scenarios import fewest_clients
from fltest.hunting.search import Example
from fltest.hunting.trial import run_trial
from fltest.tasks.synthetic import Scenario, Update, as_type

TRIES = 40  # in each step, before Hypothesis has a smaller failure to shrink
NOISY_SIZE = 1000  # a larger tensor is kept whole if the failure may lie in its noise

Step = tuple[st.SearchStrategy[Any], Callable[[Scenario, Any], Scenario]]


def shrink(spec: RunSpec, scratch: Path, example: Example) -> Example:
    """Return the smallest example found. One that hangs stays as it is, since each try would take seconds."""
    if example.trial.hangs:
        return example
    scenario = replace(example.trial.scenario, rounds=example.trial.scenario.rounds[: example.symptom.round])
    example = _failing(spec, scratch, replace(scenario, is_serialised=False), example) or example
    is_late = scenario.strategy.definition(spec.base_dir).timing == "asynchronous"
    for step in (*[_staleness] * is_late, _tensors, _clients, _elements, _counts, _numbers):
        example = _shrunk_by(spec, scratch, example, *step(spec, example.trial.scenario))
    return example


def _failing(spec: RunSpec, scratch: Path, scenario: Scenario, like: Example) -> Example | None:
    if scenario.strategy.definition(spec.base_dir).too_few(scenario.num_clients):
        return None
    if _has_sound_reply(like.trial.scenario, like.symptom.round) and not _has_sound_reply(
        scenario, len(scenario.rounds)
    ):
        return None
    trial, wanted = run_trial(spec, scratch, scenario), like.symptom
    for symptom in trial.symptoms:
        if wanted.cause == "unexplained" and symptom.kind == wanted.kind and symptom.finding:
            # A model of a few numbers fits some description by chance.
            told = {"cause": wanted.cause, "message": "the result is not the definition's", "found_weights": None}
            symptom = symptom._replace(cause=wanted.cause, finding=symptom.finding.model_copy(update=told))
        example = Example(trial, symptom)
        if symptom.cause == wanted.cause and symptom.round == len(scenario.rounds) and example.rank[0] <= like.rank[0]:
            return example
    return None


def _has_sound_reply(scenario: Scenario, round: int) -> bool:
    """Without one, a round shows another fault, however alike its name."""
    return not all(update.failure for update in scenario.arrivals(round).values())


def _shrunk_by(
    spec: RunSpec, scratch: Path, example: Example, choices: st.SearchStrategy[Any], apply: Callable[..., Scenario]
) -> Example:
    whole = example.trial.scenario

    @cache
    def failing(choice: Hashable) -> Example | None:
        with np.errstate(all="ignore"):
            return _failing(spec, scratch, apply(whole, choice), example)

    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    settings = hypothesis.settings(SETTINGS, max_examples=TRIES, phases=phases)
    with suppress(hypothesis.errors.NoSuchExample):
        least = hypothesis.find(choices, lambda choice: bool(failing(choice)), settings=settings, random=Random(0))
        return failing(least) or example
    return example


def _some_of(count: int, fewest: int) -> st.SearchStrategy[tuple[int, ...]]:
    """Places in a list of `count`."""
    places = st.lists(st.integers(0, count - 1), min_size=min(fewest, count), unique=True)
    return places.map(lambda some: tuple(sorted(some)))


def _updates(scenario: Scenario) -> Iterator[Update]:
    return (update for round in scenario.rounds for update in round)


def _with_arrays(scenario: Scenario, initial: Weights, change: Callable[[str, np.ndarray], np.ndarray]) -> Scenario:
    """With that model, and each update changed. Tensors that the model lacks go."""

    def changed(update: Update) -> Update:
        return update._replace(arrays={key: change(key, one) for key, one in update.arrays.items() if key in initial})

    return replace(scenario, initial=initial, rounds=[list(map(changed, round)) for round in scenario.rounds])


def _staleness(spec: RunSpec, scenario: Scenario) -> Step:
    """Replies that are less late, which then need fewer steps before them."""

    def apply(whole: Scenario, most: int) -> Scenario:
        rounds = [[u._replace(staleness=min(u.staleness, most)) for u in some] for some in whole.rounds]
        return replace(whole, rounds=rounds)

    return st.integers(0, max(update.staleness for update in _updates(scenario))), apply


def _tensors(spec: RunSpec, scenario: Scenario) -> Step:
    """Fewer tensors, and fewer rounds before the last. A parameter stays, as every model has one."""
    names, layout = list(scenario.initial), scenario.layout

    def apply(whole: Scenario, choice: tuple[int, tuple[int, ...]]) -> Scenario:
        chosen = {names[place] for place in choice[1]}
        chosen |= {whole.tied_to[name] for name in chosen}
        local = set(whole.knobs.get("local_tensors", ()))
        chosen |= local
        if not any(whole.initial[name].size for name in chosen.intersection(layout.trainable) - local):
            chosen |= set(layout.trainable[:1])
        kept = [name for name in names if name in chosen]
        part = replace(
            whole,
            layout=Layout({name: layout.dtypes[name] for name in kept}, [n for n in layout.trainable if n in chosen]),
            tied_to={name: whole.tied_to[name] for name in kept},
            rounds=whole.rounds[-choice[0] :],
        )
        return _with_arrays(part, {name: whole.initial[name] for name in kept}, lambda name, array: array)

    fewest = 2 if any(update.failure not in (None, "error") for update in _updates(scenario)) else 1
    return st.tuples(st.integers(1, len(scenario.rounds)), _some_of(len(names), fewest)), apply


def _clients(spec: RunSpec, scenario: Scenario) -> Step:
    """Fewer clients, numbered anew, with the spec's own parameters if they serve."""
    strategies = list(dict.fromkeys([spec.strategy, scenario.strategy]))

    def apply(whole: Scenario, choice: tuple[StrategyChoice, tuple[int, ...]]) -> Scenario:
        strategy, kept = choice
        rounds = [
            [u._replace(client=kept.index(u.client)) for u in round if u.client in kept] for round in whole.rounds
        ]
        knobs = {**whole.knobs, **({"num_clients": len(kept) + 1} if "num_clients" in whole.knobs else {})}
        return replace(whole, strategy=strategy, rounds=rounds, knobs=knobs)

    fewest = min(fewest_clients(spec, strategy) for strategy in strategies)
    return st.tuples(st.sampled_from(strategies), _some_of(scenario.num_clients, fewest)), apply


def _elements(spec: RunSpec, scenario: Scenario) -> Step:
    """A few elements of each tensor: the non-finite ones, then those that move most. A gain makes up for the rest."""
    is_noisy = any(map(scenario.strategy.params.get, NOISE_PARAMS))
    ranked = {}
    for name, array in scenario.initial.items():
        moves = np.max([np.abs(update.arrays[name]).ravel() for update in _updates(scenario)], axis=0)
        ranked[name] = np.argsort(-np.where(np.isfinite(moves + array.ravel()), moves, np.inf), kind="stable")

    def apply(whole: Scenario, choice: tuple[int, int, float]) -> Scenario:
        size, gain, skipped = choice[0], choice[2], choice[1]

        def part(name: str, array: np.ndarray) -> np.ndarray:
            if is_noisy and array.size > NOISY_SIZE:
                return np.full(array.size, array.flat[ranked[name][0]])
            return array.ravel()[np.roll(ranked[name], -skipped)[:size]] if array.size > size else array

        def scaled(name: str, array: np.ndarray) -> np.ndarray:
            return part(name, array) * (gain if name in whole.layout.trainable else 1)

        return _with_arrays(whole, {name: part(name, array) for name, array in whole.initial.items()}, scaled)

    gains = [1, 10, 1000] if scenario.strategy.definition(spec.base_dir).clips else [1]
    return st.tuples(st.sampled_from([1, 2, 4, 8, 16]), st.integers(0, 2), st.sampled_from(gains)), apply


def _counts(spec: RunSpec, scenario: Scenario) -> Step:
    """Example counts of 1, or of 1, 2, 3 and so on, or with one digit."""
    ranks = sorted({0, *(update.weight for update in _updates(scenario))})
    ways: Sequence[Callable[[int], int]] = [lambda _: 1, ranks.index, lambda count: int(_rounded(count, 1))]

    def apply(whole: Scenario, way: int) -> Scenario:
        return replace(whole, rounds=[[u._replace(weight=ways[way](u.weight)) for u in some] for some in whole.rounds])

    return st.integers(0, len(ways) - 1), apply


def _numbers(spec: RunSpec, scenario: Scenario) -> Step:
    """Few digits, and a model of zeros."""

    def apply(whole: Scenario, choice: tuple[int, bool]) -> Scenario:
        digits, keeps_model = choice
        initial = {
            name: as_type(
                _rounded(array, digits) if keeps_model else np.where(np.isfinite(array), 0, array),
                whole.layout.dtypes[name],
            )
            if name in whole.layout.floats
            else array
            for name, array in whole.initial.items()
        }
        return _with_arrays(whole, initial, lambda name, array: _rounded(array, digits))

    return st.tuples(st.integers(1, 3), st.booleans()), apply


def _rounded(values: Any, digits: int) -> np.ndarray:
    """To so many significant digits."""
    values = np.asarray(values, np.float64)
    unit = 10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - digits)
    return np.where(np.isfinite(values) & (unit > 0), np.rint(values / unit) * unit, values)
