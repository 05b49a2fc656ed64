"""Other algorithms that a framework may have run under a strategy's name."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fltest._base.arrays import Weights, conform, update_norm
from fltest.audit.expectation import Expectation
from fltest.audit.oracles import bulyan_expectation, bulyan_picks
from fltest.strategies import Bulyan, FedAdam, FixedClipping, Krum, Strategy
from fltest.strategies.base import Round
from fltest.strategies.clipping import clipped_mean
from fltest.strategies.krum import krum_scores, squared_distances


class Variant(NamedTuple):
    cause: str
    message: str
    value: Weights
    bound: Weights | None = None


def variants(strategy: Strategy, round: Round, expected: Expectation, found: Weights, number: int) -> Iterator[Variant]:
    has_counters = len(round.floats) < len(round.model)
    everything = list(round.model)
    counted = "integer buffers, such as BatchNorm's batch counter, were counted in the"
    if isinstance(strategy, FedAdam):
        yield from _bias_corrections(strategy, round, expected, number)
    elif isinstance(strategy, Bulyan):
        yield from _bulyan_selections(strategy, round, found)
        for picked in bulyan_picks(strategy, round, everything) if has_counters else []:
            other = bulyan_expectation(strategy, round, picked, found)
            yield Variant("counters_in_distance", f"{counted} distances", other.value, other.bound)
    elif isinstance(strategy, Krum) and has_counters:
        value, _ = strategy.aggregate(replace(round, floats=everything), None, None)
        yield Variant("counters_in_distance", f"{counted} distances", value)
    elif isinstance(strategy, FixedClipping) and has_counters:
        norms = np.array([update_norm(reply, round.model, everything) for reply in round.replies])
        value = clipped_mean(round, norms, expected.facts["clip_norm"])
        yield Variant("counters_in_norm", f"{counted} update's norm", value)
    if not expected.state:
        halved = [conform(_float16(reply), reply) for reply in round.replies]
        value, _ = strategy.aggregate(replace(round, replies=halved), None, np.random.default_rng(0))
        yield Variant("float16_up", "the clients' models were rounded to float16 before aggregation", value)


def _float16(weights: Weights) -> Weights:
    return {name: array.astype(np.float16) for name, array in weights.items()}


def _bias_corrections(strategy: FedAdam, round: Round, expected: Expectation, number: int) -> Iterator[Variant]:
    for exponent, said in ((number + 1, "round + 1"), (number, "round")):
        first, second = 1 - strategy.beta_1**exponent, (1 - strategy.beta_2**exponent) ** 0.5
        # Written as a factor on the step, or on m and v, which also rescales τ.
        for tau in (strategy.tau, strategy.tau * second):
            value = {
                name: round.model[name] + strategy.eta * second / first * m / (np.sqrt(v) + tau)
                for name, (m, v) in expected.facts["moments"].items()
            }
            bound = {name: expected.bound[name] * max(1, strategy.tau / tau / first) for name in value}
            message = f"Adam's bias correction was applied, with exponent {said}; the definition has none"
            yield Variant("bias_correction", message, value, bound)


def _bulyan_selections(strategy: Bulyan, round: Round, found: Weights) -> Iterator[Variant]:
    size = len(round.replies)
    for names in (round.floats, list(round.model)):
        scores = krum_scores(squared_distances(round, names), range(size), strategy.num_byzantine)
        picked = np.argsort(scores)[: size - 2 * strategy.num_byzantine].tolist()
        other = bulyan_expectation(strategy, round, picked, found)
        message = "clients were picked in one pass of Krum's scores, and not one at a time with each removed"
        yield Variant("one_pass_selection", message, other.value, other.bound)
