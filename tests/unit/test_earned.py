"""No PASS for a wrong aggregate and no alarm for a right one, whatever the type and the values."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import IN_ROUNDS, audited, made_up_run
from hypothesis import given, settings
from hypothesis import strategies as st

from fltest._base.rounds import Delivery, Layout, Reply, Round
from fltest.federation.formula import FormulaAggregator
from fltest.judging.judge import Judge
from fltest.strategies import STRATEGIES
from fltest.trace.format import Header

COUNTS = [10, 80, 25, 40, 15, 60, 5]
LARGEST = {"float16": 6e4, "bfloat16": 3e38, "float32": 3e38, "float64": 1e308}


def stored(array, dtype):
    """Rounded to the type. bfloat16 is held as float32."""
    tensor = torch.tensor(np.asarray(array, np.float64)).to(getattr(torch, dtype))
    return (tensor.float() if dtype == "bfloat16" else tensor).numpy()


def extras(client):
    return {"steps": np.array(1 + client), "loss": np.array(1 + client / 2), "lr": np.array(0.5)}


def a_round(dtype="float32", seed=0, odd=None, senders=(0,), where=slice(0, 1), step=0.05, size=60):
    """`odd` lies at `where` in the senders' replies; a sender of None is the global model."""
    rng = np.random.default_rng(seed)
    before = rng.normal(size=size)
    models = {None: before} | {client: before + step * rng.normal(size=size) for client in range(len(COUNTS))}
    for sender in senders if odd is not None else ():
        models[sender][where] = odd
    models = {
        sender: {"w": stored(w, dtype), "scale": stored(w[-1], dtype), "flag": np.array([True]), "count": np.array(3)}
        for sender, w in models.items()
    }
    model = models.pop(None)
    return Round(
        number=1,
        model=model,
        layout=Layout({"w": dtype, "scale": dtype, "flag": "bool", "count": "int64"}, ["w", "scale"]),
        replies=[Reply(client, arrays, COUNTS[client], extras(client)) for client, arrays in models.items()],
        deliveries=[Delivery(client=client, node=str(client), told={}, received=lambda: model) for client in models],
    )


def by_formula(strategy, round):
    return FormulaAggregator(
        strategy, round.model, round.layout, 0, population=len(COUNTS), drawn=len(COUNTS)
    ).aggregate(round.replies)


def outcome(strategy, round, result):
    judge = Judge(Header(dtypes=dict(round.layout.dtypes)), strategy)
    judge.look_at(
        replace(
            round,
            result=round.model | {name: stored(result[name], round.layout.dtypes[name]) for name in ("w", "scale")},
        )
    )
    return audited([made_up_run(num_rounds=1).model_copy(update={"audit": judge.audit()})])[0]


def equal_weights(round):
    return replace(round, replies=[replace(reply, weight=1) for reply in round.replies])


WRONG = {
    "unchanged": lambda strategy, round: round.model,
    "first only": lambda strategy, round: round.replies[0].arrays,
    "unweighted": lambda strategy, round: by_formula(STRATEGIES["fedavg"](), equal_weights(round)),
    "plain mean": lambda strategy, round: by_formula(STRATEGIES["fedavg"](), round),
    "all NaN": lambda strategy, round: {name: array * np.nan for name, array in round.model.items()},
    "zeros for odd values": lambda strategy, round: {
        n: np.nan_to_num(a, posinf=0, neginf=0) for n, a in by_formula(strategy, round).items()
    },
}
SPOILT_BY_ONE_VALUE = {"qfedavg", "percentile_privacy", "secure_aggregation"}  # it has no norm, rank or level
BY_FORMULA = [name for name in IN_ROUNDS if name != "svt_privacy"]  # which is judged by what it released
PLACES = [(0,), (3,), (0, 1), (1, 2, 4, 5), tuple(range(7)), (None, *range(7))]
ROUNDS = st.builds(
    lambda dtype, odd, **rest: a_round(dtype, odd=odd * LARGEST[dtype] if odd and abs(odd) <= 1 else odd, **rest),
    dtype=st.sampled_from(list(LARGEST)),
    seed=st.integers(0, 999),
    odd=st.sampled_from([None, np.nan, np.inf, -np.inf, 1, -1, 1e-2, 1e-15]),
    senders=st.sampled_from(PLACES),
    where=st.sampled_from([slice(0, 1), slice(0, 30), slice(59, 60), slice(None)]),
    step=st.sampled_from([0.05, 0.5]),
)


def differs(result, right, dtype):
    """By more than rounding, in some element."""
    one, other = (np.float64(stored(model["w"], dtype)) for model in (result, right))
    finite = np.isfinite(one) & np.isfinite(other)
    tolerance = 40 * torch.finfo(getattr(torch, dtype)).eps
    return np.any(np.isfinite(one) != np.isfinite(other)) or not np.allclose(
        one[finite], other[finite], tolerance, tolerance
    )


@pytest.mark.parametrize("name", BY_FORMULA)
@settings(max_examples=80)
@given(round=ROUNDS, wrong=st.sampled_from(list(WRONG)))
def test_a_wrong_aggregate_is_never_a_pass_and_the_right_one_never_fails(name, round, wrong):
    strategy, dtype = STRATEGIES[name](**{"clip_norm": 0.1} if "clip" in name else {}), round.layout.dtypes["w"]
    with np.errstate(all="ignore"):
        right, result = by_formula(strategy, round), WRONG[wrong](strategy, round)
        assert outcome(strategy, round, right).status != "FAIL"
        if differs(result, right, dtype):
            assert outcome(strategy, round, result).status != "PASS"


@pytest.mark.parametrize("dtype", LARGEST)
@pytest.mark.parametrize("name", BY_FORMULA)
@pytest.mark.parametrize(("odd", "senders"), [(None, ()), (np.nan, (0,)), (np.inf, (0,)), (-np.inf, PLACES[-1])])
def test_a_mask_or_one_faulty_client_leaves_the_round_judged(name, dtype, odd, senders):
    strategy, round = STRATEGIES[name](), a_round(dtype, odd=odd, senders=senders)
    is_spoilt = name in SPOILT_BY_ONE_VALUE and senders == (0,)
    assert outcome(strategy, round, by_formula(strategy, round)).status == ("INCONCLUSIVE" if is_spoilt else "PASS")


def cause(name, round, result, **params):
    with np.errstate(all="ignore"):
        found = outcome(STRATEGIES[name](**params), round, result(round))
    return found.evidence.get("cause", found.status)


def each(change):
    return lambda round: {name: change(round.stack(name)) for name in ("w", "scale")}


def weighted(values):
    return np.average(values, axis=0, weights=COUNTS)


def test_what_each_strategy_owes_a_nan():
    round = a_round(odd=np.nan)
    assert cause("fedavg", round, each(weighted)) == "PASS"
    assert cause("fedavg", round, each(lambda values: values.mean(axis=0))) == "unweighted"
    assert (
        cause("fedavg", round, each(lambda values: weighted(values) * (values.sum() / values.sum())))
        == "non_finite_spread"
    )
    assert cause("fedavg", round, each(lambda values: np.nan_to_num(weighted(values)))) == "INCONCLUSIVE"
    assert cause("median", round, each(lambda values: np.median(values, axis=0))) == "not_withstood"
    assert cause("median", round, each(lambda values: np.nanmedian(values, axis=0))) == "PASS"
    assert cause("krum", round, each(lambda values: values[0])) == "not_withstood"
    assert cause("krum", a_round(odd=np.nan, senders=(0, 1)), each(lambda values: values[0])) == "INCONCLUSIVE"
    assert cause("fixed_clipping", round, each(weighted), clip_norm=99) == "PASS"
    long = a_round(odd=np.nan)
    long.replies[0].arrays["w"][1:] *= 500
    assert cause("fixed_clipping", long, each(weighted), clip_norm=9) == "clipping_disabled"
    assert cause("fixed_clipping", a_round(odd=1e30, senders=range(7)), lambda round: round.model) == "INCONCLUSIVE"
    mask = a_round(odd=-np.inf, senders=PLACES[-1])
    assert cause("fedavg", mask, each(lambda values: values[0] + weighted(values - values[0]))) == "infinity_lost"


def in_own_type(round):
    dtype = getattr(torch, round.layout.dtypes["w"])
    return {
        name: sum(
            torch.tensor(reply.arrays[name]).to(dtype) * float(share)
            for reply, share in zip(round.replies, round.shares, strict=True)
        )
        .double()
        .numpy()
        for name in ("w", "scale")
    }


@pytest.mark.parametrize("dtype", LARGEST)
def test_a_sum_in_the_models_own_type_passes_and_hides_no_mistake(dtype):
    for seed in range(10):
        round = a_round(dtype, seed, step=0.01, size=5000)
        # Far from zero, where the bound of a 16-bit type is wider than the updates.
        for model in (round.model, *(reply.arrays for reply in round.replies)):
            model["w"] = stored(
                np.float64(model["w"]) - np.float64(a_round(dtype, seed, size=5000).model["w"]) + 1.5, dtype
            )
        assert cause("fedavg", round, in_own_type) == "PASS"
        assert cause("fedavg", round, lambda round: in_own_type(equal_weights(round))) != "PASS"


def test_float64_is_held_to_its_own_precision():
    assert cause("fedavg", a_round("float64"), each(lambda values: np.float32(weighted(values)))) == "float32_aggregate"


def test_a_wrong_mean_far_below_the_noise_is_found():
    round, params = a_round(size=40_000, step=0.01), {"clip_norm": 9, "noise_multiplier": 0.03}
    strategy = STRATEGIES["fixed_clipping"](**params)
    assert cause("fixed_clipping", round, lambda round: by_formula(strategy, round), **params) == "PASS"
    assert (
        cause("fixed_clipping", round, lambda round: by_formula(strategy, equal_weights(round)), **params)
        == "wrong_mean_under_noise"
    )


@pytest.mark.parametrize("clip_norm", [0.1, 99])
def test_a_fault_beside_the_right_clipping_is_not_put_down_to_the_clipping(clip_norm):
    def update_alone(round):
        right = by_formula(STRATEGIES["fixed_clipping"](clip_norm=clip_norm), round)
        return {name: right[name] - round.model[name] for name in ("w", "scale")}

    assert cause("fixed_clipping", a_round(), update_alone, clip_norm=clip_norm) == "new_model_term"


@pytest.mark.parametrize("seed", range(6))
def test_a_clipping_norm_that_stands_still_has_not_moved_the_wrong_way(seed):
    stuck, round = STRATEGIES["fixed_clipping"](clip_norm=0.2), a_round(seed=seed)
    strategy = STRATEGIES["adaptive_clipping"](clip_norm=0.2, count_stddev=0)
    judge = Judge(Header(dtypes=dict(round.layout.dtypes)), strategy)
    judge.look_at(replace(round, result=(model := by_formula(stuck, round))))
    deliveries = [replace(one, received=lambda: model) for one in round.deliveries]
    round = replace(round, number=2, model=model, deliveries=deliveries)
    judge.look_at(replace(round, result=by_formula(stuck, round)))
    finding = judge.audit().finding
    assert (finding.round, finding.cause) == (2, "next_norm_dropped")


def test_noise_below_rounding_and_too_few_replies_are_inconclusive():
    assert cause("fixed_clipping", a_round(), each(weighted), clip_norm=9, noise_multiplier=1e-9) == "INCONCLUSIVE"
    assert cause("bulyan", a_round(), each(weighted), num_byzantine=2) == "INCONCLUSIVE"


@pytest.mark.parametrize(
    ("name", "params", "warning"),
    [
        ("fedavg", {}, None),
        ("fedprox", {}, None),
        ("fixed_clipping", {"clip_norm": 0.1}, None),
        ("fedprox", {"mu": 0}, "never differed from plain FedAvg"),
        ("fedavgm", {}, "never differed from plain FedAvg"),
        ("fixed_clipping", {"clip_norm": 99}, "nothing was clipped"),
        (
            "fixed_clipping",
            {"clip_norm": 0.1, "noise_multiplier": 0.01},
            f"multiplier is {0.01 * 235 / (7 * 80):.3g}, not 0.01",
        ),
    ],
)
def test_warnings(name, params, warning):
    strategy, round = STRATEGIES[name](**params), a_round()
    found = outcome(strategy, round, by_formula(strategy, round))
    assert found.status == "PASS"
    assert [warning in text for text in found.warnings] == ([True] if warning else [])


@pytest.mark.parametrize("name", ["krum", "fixed_clipping", "fedadam", "median"])
def test_an_error_just_beyond_the_bound_is_not_put_down_to_a_mistake_that_fits_no_better(name):
    strategy, round = STRATEGIES[name](), a_round(step=1e-6)
    right = next(strategy.expectations(round, None))
    evidence = outcome(strategy, round, right.value | {"w": right.value["w"] + 1.6 * right.bound["w"]}).evidence
    assert evidence["cause"] == "unexplained"
