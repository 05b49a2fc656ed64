"""The checks of a plain script's federation, on rounds that are made up."""

from dataclasses import replace

import numpy as np
import pytest

from fltest._base.rounds import Delivery, Layout, Recovered, Reply, Round
from fltest.judging.judge import Judge
from fltest.trace.format import SERVER, Header, Server

SIZES = [30, 20, 50, 40]
SOUND = Recovered(
    population=4,
    sizes=sorted(SIZES),
    last=3,
    has_one_module=False,
    aliases=0,
    reset=[],
    reset_parameters=[],
    momentum=[],
    evaluated=[SERVER],
    test_sets=[None],
    repeated_set=None,
    training_place="main.py, line 20",
    evaluation_place="main.py, line 40",
)


def mean(replies):
    return np.average([one.arrays["w"] for one in replies], axis=0, weights=[one.weight for one in replies])


def last(replies):
    return replies[-1].arrays["w"]


def audit_of(facts, *, rule=mean, draws=((0, 1, 2, 3),) * 3, is_claimed=False):
    """`facts` gives what differs from a sound round, and may depend on the round's number."""
    server = Server(place="main.py", definition=None, claims_definition=False, sends_global_model=False)
    server = (Server(place="main.py") if is_claimed else server).model_copy(update={"is_recovered": True})
    judge, rng = Judge(Header(dtypes={"w": "float64"}, server=server)), np.random.default_rng(0)
    model, layout = {"w": rng.normal(size=40)}, Layout({"w": "float64"}, ["w"])
    for number, draw in enumerate(draws, start=1):
        replies = [Reply(one, {"w": model["w"] + rng.normal(0, 0.1, 40)}, SIZES[one]) for one in draw]
        seen = replace(SOUND, **facts if isinstance(facts, dict) else facts(number=number))
        sent = [Delivery(client=one, node=str(one), told={}, received=model.copy) for one in draw]
        round = Round(number=number, model=model, layout=layout, replies=replies, deliveries=sent, recovered=seen)
        judge.look_at(replace(round, result=(model := {"w": rule(replies)})))
    return judge.audit()


def causes(audit):
    return list(dict.fromkeys(one.cause for one in audit.findings))


STATISTICS, HEAD = {"reset": ["norm.running_mean"]}, {"reset": ["head"], "reset_parameters": ["head"]}


@pytest.mark.parametrize(
    ("facts", "found"),
    [
        ({}, []),
        (STATISTICS, ["state_not_sent"]),
        (STATISTICS | {"evaluated": []}, []),
        ({"momentum": [(0, 1)]}, ["state_shared"]),
        ({"evaluated": [3]}, ["wrong_model_evaluated"]),
        ({"evaluated": [3, SERVER]}, []),
        (lambda number: {"evaluated": [3 if number > 1 else SERVER]}, []),
        ({"test_sets": [(0, 4)]}, ["wrong_evaluators"]),
        (lambda number: {"test_sets": [(number, 4)]}, []),
        (lambda number: {"evaluated": [SERVER] * 4, "repeated_set": number}, ["wrong_evaluators"]),
        ({"evaluated": [SERVER] * 4, "repeated_set": 7}, []),
    ],
)
def test_what_clients_keep_and_what_is_evaluated(facts, found):
    assert causes(audit_of(facts)) == found


def test_parameters_that_begin_anew_fail_only_against_a_claim():
    free = audit_of(HEAD)
    assert (causes(free), "head change in training" in "".join(free.warnings)) == ([], True)
    assert causes(audit_of(HEAD, is_claimed=True)) == ["tensor_not_aggregated"]


@pytest.mark.parametrize(
    ("facts", "rounds", "is_aliased"),
    [
        ({"has_one_module": True, "aliases": 4}, 1, True),
        ({"has_one_module": True}, 3, False),  # a rule that selects takes the last three times in 1 of 64 runs
        ({"has_one_module": True}, 4, True),
        ({"aliases": 4}, 4, False),
    ],
)
def test_the_last_clients_model_is_put_down_to_aliases_only_beyond_chance(facts, rounds, is_aliased):
    assert ("replies_aliased" in causes(audit_of(facts, rule=last, draws=[range(4)] * rounds))) == is_aliased


@pytest.mark.parametrize(
    ("draws", "found", "warning"),
    [
        ([(0, 1), (2, 3)] * 10, [], None),
        ([(1, 3)] * 3, [], "more rounds would tell"),
        ([(1, 3)] * 20, ["client_starved"], None),
        ([(0, 1)] * 20, [], "right only if they are held out"),
        ([(0, 1), (1, 2), (0, 2)] * 12, ["client_starved"], None),
    ],
)
def test_a_client_that_is_never_drawn(draws, found, warning):
    audit = audit_of({}, draws=draws)
    assert causes(audit) == found
    assert [warning in text for text in audit.warnings] == [True] * bool(warning)
