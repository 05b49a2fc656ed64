"""For each family of strategies: the formula's result, with the rounding that may surround it."""

import itertools
from collections.abc import Iterator
from functools import singledispatch
from typing import Any

import numpy as np

from fltest._base.arrays import Weights
from fltest.audit.expectation import EPSILON, TINY, Expectation, mean_bound, norm_tolerance, sum_bound
from fltest.audit.oracle_clipping import clipping_expectation
from fltest.strategies import Bulyan, FedAvg, FedAvgM, FedYogi, FixedClipping, Krum, Strategy
from fltest.strategies.base import Round
from fltest.strategies.coordinatewise import Coordinatewise
from fltest.strategies.krum import krum_scores, plain_shares, squared_distances
from fltest.strategies.optimizers import Adaptive

MAX_TIES = 2000  # only clients that send the same model tie this often, and then any choice serves


@singledispatch
def expectations(strategy: Strategy, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    """Every result that the definition allows: more than one where a tie may go either way."""
    raise NotImplementedError(type(strategy))


def _weighted(round: Round, shares: np.ndarray) -> Expectation:
    return Expectation(value=round.mean(shares), bound=mean_bound(round, shares), shares=shares)


@expectations.register
def _average(strategy: FedAvg, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    yield _weighted(round, round.shares)


@expectations.register
def _clipping(strategy: FixedClipping, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    yield clipping_expectation(strategy, round, state, found)


@expectations.register
def _momentum(strategy: FedAvgM, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    moments, errors = state or (None, {})
    value, moments = strategy.aggregate(round, moments, None)
    bound, errors = mean_bound(round, round.shares), dict(errors)
    for name in round.trainable:
        carried = strategy.beta * errors.get(name, 0.0)
        errors[name] = carried + 2 * bound[name] + 2 * EPSILON * np.abs(moments[name])
        bound[name] = strategy.eta * errors[name] + _step_rounding(round.model[name], value[name])
    yield Expectation(value=value, bound=bound, state=(moments, errors))


def _step_rounding(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return 4 * EPSILON * (np.abs(before) + np.abs(after - before)) + TINY


@expectations.register
def _adaptive(strategy: Adaptive, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    """Carries an error for m and an interval for v from round to round, as the framework carries m and v."""
    moments, errors = state or (None, {})
    value, moments = strategy.aggregate(round, moments, None)
    bound, errors = mean_bound(round, round.shares), dict(errors)
    for name in round.trainable:
        m, slack = np.abs(moments[name][0]), bound[name].astype(np.float64)
        delta = np.abs(round.combine(name, round.shares) - round.model[name])
        m_error, *v_range = errors.get(name, (0.0, strategy.initial_v, strategy.initial_v))
        m_error = strategy.beta_1 * m_error + 2 * (1 - strategy.beta_1) * slack + 2 * EPSILON * m
        low, high = _next_v_range(strategy, v_range, [np.maximum(delta - slack, 0) ** 2, (delta + slack) ** 2])
        errors[name] = (m_error, low, high)
        most, least = 1 / (np.sqrt(low) + strategy.tau), 1 / (np.sqrt(high) + strategy.tau)
        spread = strategy.eta * (m_error * most + m * (most - least))
        bound[name] = spread + _step_rounding(round.model[name], value[name])
    yield Expectation(value=value, bound=bound, state=(moments, errors), facts={"moments": moments})


def _next_v_range(strategy: Adaptive, v: list[Any], squared: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(strategy, FedYogi):
        # Where v and Δ² overlap, rounding decides the sign.
        least, most = ((1 - strategy.beta_2) * end for end in squared)
        low = v[0] + np.where(v[1] < squared[0], least, -most)
        high = v[1] + np.where(v[0] > squared[1], -least, most)
    else:
        low, high = (strategy.second_moment(*ends) for ends in zip(v, squared, strict=True))
    rounding = 3 * EPSILON * np.maximum(high, v[1]) + TINY
    return np.maximum(low - rounding, 0), high + rounding


@expectations.register
def _ranked(strategy: Coordinatewise, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    value, bound = {}, {}
    for name in round.model:
        # Sized by the values kept: an attacker's outlier must not widen the bound.
        kept = strategy.kept(round.stack(name))
        value[name] = kept.mean(axis=0)
        bound[name] = sum_bound(len(kept), np.abs(kept).mean(axis=0) + np.abs(round.model[name]))
    yield Expectation(value=value, bound=bound)


@expectations.register
def _krum(strategy: Krum, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    size, tolerance = len(round.replies), norm_tolerance(round)
    scores = krum_scores(squared_distances(round, round.floats), range(size), strategy.num_byzantine)
    count = strategy.selected(size)
    ranked = np.argsort(scores, kind="stable").tolist()
    last = scores[ranked[count - 1]]
    tied = [client for client in ranked if abs(scores[client] - last) <= 2 * tolerance * last]
    sure = [client for client in ranked[:count] if client not in tied]
    for rest in itertools.islice(itertools.combinations(tied, count - len(sure)), MAX_TIES):
        yield _weighted(round, plain_shares([*sure, *rest], size))


@expectations.register
def _bulyan(strategy: Bulyan, round: Round, state: Any, found: Weights) -> Iterator[Expectation]:
    for picked in bulyan_picks(strategy, round, round.floats):
        yield bulyan_expectation(strategy, round, picked, found)


def bulyan_picks(strategy: Bulyan, round: Round, names: list[str]) -> list[list[int]]:
    size, tolerance = len(round.replies), norm_tolerance(round)
    distances = squared_distances(round, names)
    remainders = [tuple(range(size))]
    for _ in range(size - 2 * strategy.num_byzantine):
        following = []
        for left in remainders:
            scores = krum_scores(distances, left, strategy.num_byzantine)
            best = np.flatnonzero(scores <= scores.min() * (1 + 2 * tolerance))
            following += [left[:place] + left[place + 1 :] for place in best]
        remainders = list(dict.fromkeys(following))[:MAX_TIES]
    return [[client for client in range(size) if client not in left] for left in remainders]


def bulyan_expectation(strategy: Bulyan, round: Round, picked: list[int], found: Weights) -> Expectation:
    value, bound = {}, {}
    for name in round.model:
        values = round.stack(name)[picked]
        spreads, means = strategy.windows(values)
        # Two values equally far from the median within rounding: either may be kept.
        rounding = sum_bound(len(picked), np.abs(np.median(values, axis=0)) + spreads.min(axis=0))
        allowed = spreads <= spreads.min(axis=0) + rounding
        low, high = (np.where(allowed, means, np.inf).min(axis=0), np.where(allowed, means, -np.inf).max(axis=0))
        value[name], bound[name] = np.clip(found[name], low, high), rounding
    return Expectation(value=value, bound=bound)
