"""The checks of rounds, on small traces in memory."""

from dataclasses import replace

import numpy as np
import pytest

from fltest._base.arrays import digest
from fltest._base.rounds import TrainingGap
from fltest.checks._replay import Replayed
from fltest.judging.judge import Judge
from fltest.trace.format import MODEL, CallEntry, Header, Server
from fltest.trace.memory import MemoryTrace

COUNTS = (30, 20, 50, 40)
UNKNOWN = Server(place="Mine", definition=None, claims_definition=False, sends_global_model=False)


def mean(models, counts, model=None):
    return np.average(models, axis=0, weights=counts)


def federate(
    rule=mean, *, server=None, start=1.0, counts=COUNTS, deliver=None, call=None, after=None, train=np.copy, **header
):
    """Three rounds. `deliver` chooses what a client gets, `call` changes its entry, and `after` adds to the round."""
    rng, trace = np.random.default_rng(0), MemoryTrace()
    history = [start * rng.normal(size=40)]
    header = {"clients": list(range(len(counts))), "settings": {"lr": 0.1}, "server": server or Server(), **header}
    trace.start(Header(dtypes={"w": "float64"}, **header), {"w": history[0]})
    for round in (1, 2, 3):
        sent = [train(history[-1]) + rng.normal(0, 0.1, 40) for _ in counts]
        for client, count in enumerate(counts):
            entry = {"client": client, "weight": count, "told": {"round": round, "lr": 0.1}}
            given = deliver(history, client) if deliver else history[-1]
            for changed in call(entry, round) if call else [entry]:
                trace.add_call(round, CallEntry(**changed), {MODEL: {"w": given}}, {MODEL: {"w": sent[client]}})
        history.append(rule(sent, counts, history[-1]))
        trace.add_aggregate(round, None, {"w": history[-1]})
        if after:
            after(trace, round, history)
    return trace


def audit_of(trace, again=None):
    judge = Judge(trace.header)
    for round in trace.rounds():
        if again:
            judge.replay(round, lambda rounds, seed, round=round: replayed(again(), round.model, rounds))
        judge.look_at(round)
    return judge.audit()


def replayed(rule, model, rounds):
    digests = []
    for replies in rounds:
        model = {"w": rule([one.arrays["w"] for one in replies], [one.weight for one in replies], model["w"])}
        digests.append(digest(model))
    return Replayed(model, digests)


def first(audit):
    return audit.finding and (audit.finding.round, audit.finding.stage, audit.finding.cause)


def test_a_right_federation_has_no_finding_and_every_round_is_covered():
    audit = audit_of(federate())
    assert (audit.findings, audit.inconclusive, audit.unchecked) == ([], {}, [])
    assert (list(audit.error_over_bound), audit.clients) == ([1, 2, 3], 4)


def for_client_1(change, round=2):
    return lambda entry, now: change(entry) if (entry["client"], now) == (1, round) else [entry]


def noting(**fields):
    return lambda trace, round, history: trace.note(round, **fields)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ({"call": for_client_1(lambda entry: [])}, (2, "participation", "client_missing")),
        ({"call": for_client_1(lambda entry: [entry] * 2)}, (2, "participation", "client_repeated")),
        ({"after": noting(drawn=[0, 1, 2])}, (1, "participation", "client_not_drawn")),
        ({"after": noting(sampled=[0, 0]), "clients_per_round": 2}, (1, "participation", "client_drawn_twice")),
        ({"after": noting(sampled=[0]), "clients_per_round": 2}, (1, "participation", "wrong_sample_size")),
        ({"deliver": lambda history, client: history[0]}, (2, "delivery", "stale_model")),
        ({"deliver": lambda history, client: np.float16(history[-1]).astype(float)}, (1, "delivery", "float16_down")),
        ({"call": for_client_1(lambda one: [one | {"told": {"round": 2, "lr": 0.2}}])}, (2, "delivery", "wrong_lr")),
        ({"call": for_client_1(lambda one: [one | {"told": {"round": 1, "lr": 0.1}}])}, (2, "delivery", "wrong_round")),
        ({"call": for_client_1(lambda entry: [entry | {"state": ("", "a")}])}, (3, "delivery", "state_lost")),
        ({"rule": lambda models, counts, model: mean(models, None)}, (1, "aggregation", "unweighted")),
        ({"rule": lambda models, counts, model: model}, (1, "aggregation", "model_unchanged")),
        ({"rule": lambda models, counts, model: mean(models, counts) * np.nan}, (1, "health", "non_finite")),
    ],
)
def test_a_fault_is_named(fault, found):
    assert first(audit_of(federate(**fault))) == found


def trained(part, factor, rounding=1e-7):
    """The framework's update is this multiple of FLTest's."""
    gap = TrainingGap(part, abs(factor), 1.0, abs(factor - 1), abs(factor + 1), rounding)
    return audit_of(federate(call=for_client_1(lambda entry: [entry | {"training": [gap]}])))


@pytest.mark.parametrize("part", ["model", "state"])
def test_a_frameworks_trainer_is_held_to_the_definitions_update(part):
    assert first(trained(part, 1.0005)) is None
    assert first(trained(part, -1.0)) == (2, "training", f"{part}_reversed")
    assert first(doubled := trained(part, 2.0)) == (2, "training", f"{part}_trained_otherwise")
    assert "is 2 times as long as FLTest's on the same batches, at cosine 1.000" in doubled.finding.message
    blurred = trained(part, 1.2, rounding=0.1)
    assert (first(blurred), list(blurred.inconclusive)) == (None, [2])


@pytest.mark.parametrize(
    ("summed", "max_weight", "cause"),
    [
        (mean, 1000, None),
        (lambda models, counts: mean(models, None), 1000, "unweighted"),
        (
            lambda models, counts: np.clip(np.stack(models) * np.c_[list(counts)], -8, 8).sum(axis=0) / sum(counts),
            1,
            "cut_before_masking",
        ),
    ],
)
def test_a_secure_sum_is_compared_with_the_replies_before_masking(summed, max_weight, cause):
    trace = federate(lambda models, counts, model: summed(models, counts))
    judge = Judge(trace.header)
    for round in trace.rounds():
        masked = [replace(reply, arrays=round.result) for reply in round.replies]
        judge.look_at(replace(round, replies=masked, unmasked=round.replies, masking={"max_weight": max_weight}))
    audit = judge.audit()
    assert first(audit) == (cause and (1, "aggregation", cause))
    assert any("in 3 round(s), the secure sum is the weighted mean" in one for one in audit.notes) == (not cause)


def evaluating(report=np.average, model=-1):
    def after(trace, round, history):
        losses = [0.1, 0.2, 0.4, 0.8]
        for client, (count, loss) in enumerate(zip(COUNTS, losses, strict=True)):
            entry = {"weight": count, "metrics": {"loss": loss}, "evaluated": digest({"w": history[model]})}
            trace.add_call(round, CallEntry(client=client, kind="evaluate", **entry), {}, {})
        trace.note(round, reported={"loss": report(losses, weights=COUNTS)})

    return after


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (evaluating(), None),
        (evaluating(model=-2), "wrong_model_evaluated"),
        (evaluating(lambda losses, weights: np.mean(losses)), "metric_unweighted"),
        (evaluating(lambda losses, weights: losses[0]), "wrong_metric_mean"),
        (None, "wrong_evaluators"),
    ],
)
def test_an_evaluation_is_of_the_new_model_and_its_mean_is_weighted(after, cause):
    assert first(audit_of(federate(after=after, evaluates=True))) == (cause and (1, "evaluation", cause))


def sorted_counts(models, counts, model):
    return mean(models, sorted(counts))


@pytest.mark.parametrize("start", [1.0, 0.0])
def test_a_server_without_a_definition_fails_for_a_known_mistake(start):
    audit = audit_of(federate(sorted_counts, server=UNKNOWN, start=start))
    assert first(audit) == (1, "aggregation", "counts_mispaired")
    assert audit.finding.place == "Mine"


@pytest.mark.parametrize(
    ("rule", "counts"),
    [
        (lambda models, counts, model: mean(models, np.sqrt(counts)), COUNTS),
        (lambda models, counts, model: mean(models, None), COUNTS),
        (lambda models, counts, model: (model + mean(models, counts)) / 2, COUNTS),
        (lambda models, counts, model: mean(models, 1 / np.array(counts)), (10, 30)),  # also two counts swapped
    ],
)
def test_an_algorithm_of_its_own_is_neither_a_failure_nor_a_checked_formula(rule, counts):
    audit = audit_of(federate(rule, server=UNKNOWN, counts=counts), lambda: rule)
    assert (audit.findings, audit.error_over_bound) == ([], {})
    assert [one.what for one in audit.unchecked] == ["the formula of Mine"]


def test_models_that_are_added_as_if_they_were_updates_fail_and_real_updates_do_not():
    def adding(models, counts, model):
        return model + mean(models, counts)

    assert first(audit_of(federate(adding, server=UNKNOWN))) == (1, "aggregation", "previous_model_added")
    for start in (0.0, 1.0):
        steady = federate(adding, server=UNKNOWN, start=start, train=lambda model: np.ones(40))
        assert audit_of(steady).findings == []


def test_a_server_without_a_definition_is_judged_by_the_one_that_it_equals():
    def median(models, counts, model):
        return np.median(models, axis=0)

    audit = audit_of(federate(median, server=UNKNOWN), lambda: median)
    assert (audit.findings, audit.laws, list(audit.error_over_bound)) == ([], None, [1, 2, 3])


def test_a_server_that_chooses_each_clients_model_may_personalise_but_not_send_a_stale_one():
    personal = audit_of(federate(server=UNKNOWN, deliver=lambda history, client: history[-1] + client))
    assert personal.findings == []
    assert "that each client gets the right model" in [one.what for one in personal.unchecked]
    stale = audit_of(federate(server=UNKNOWN, deliver=lambda history, client: history[0]))
    assert first(stale) == (2, "delivery", "stale_model")


def krum(models, counts, model):
    flat = np.stack(models)
    return models[np.sort(np.linalg.norm(flat[:, None] - flat, axis=2), axis=1)[:, 1].argmin()]


def unit_step(models, counts, model):
    step = mean(models, counts) - model
    return model + 0.1 * step / np.linalg.norm(np.where(np.abs(step) > 1e-12, step, 0))


def signs(models, counts, model):
    return model + 0.01 * np.sign(np.sign(np.stack(models) - model).sum(axis=0))


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (krum, "had no influence"),
        (signs, "identical replies do not give that model back"),
        (lambda models, counts, model: (model + mean(models, counts)) / 2, "identical replies do not give"),
        (lambda models, counts, model: np.random.default_rng().normal(mean(models, counts), 0.01), "result is random"),
    ],
)
def test_what_an_algorithm_may_want_is_a_property(rule, said):
    audit = audit_of(federate(rule, server=UNKNOWN), lambda: rule)
    assert audit.findings == []
    assert said in "".join(audit.notes)


def delayed(by):
    def fresh():
        waiting = []

        def rule(models, counts, model):
            waiting.append(mean(models, counts))
            return waiting.pop(0) if len(waiting) > by else model

        return rule

    return fresh


@pytest.mark.parametrize(
    ("fresh", "cause"),
    [
        (delayed(1), None),
        (delayed(20), None),
        (lambda: lambda models, counts, model: model, "replies_ignored"),
        (lambda: lambda models, counts, model: mean(models, [1, 2, 3, 5]), "order_dependent"),
        (lambda: lambda models, counts, model: mean(models[1:], counts[1:]), "order_dependent"),
        (lambda: lambda models, counts, model: models[-1], "order_dependent"),
        (lambda: unit_step, "non_finite"),
        (lambda: lambda models, counts, model: np.sum(models, axis=0), "weights_not_normalised"),
        (lambda: lambda models, counts, model: np.float32(mean(models, np.sqrt(counts))), "dtype_changed"),
    ],
)
def test_the_laws_of_a_strategy(fresh, cause):
    audit = audit_of(federate(fresh(), server=UNKNOWN), fresh)
    assert first(audit) == (cause and (1, "aggregation", cause))


def test_a_sum_of_sparse_replies_is_not_taken_for_unnormalised_weights():
    def rule(models, counts, model=None):
        return np.sum(models, axis=0) / 2

    trace = MemoryTrace()
    trace.start(Header(dtypes={"w": "float64"}, server=UNKNOWN), start := {"w": np.linspace(1, 2, 40)})
    sent = [(start["w"] + 0.01 * client) * (np.arange(40) % 2 == client % 2) for client in range(4)]
    for client, model in enumerate(sent):
        trace.add_call(1, CallEntry(client=client, weight=1), {MODEL: start}, {MODEL: {"w": model}})
    trace.add_aggregate(1, None, {"w": rule(sent, None)})
    assert audit_of(trace, lambda: rule).findings == []


def test_a_loop_that_still_divides_by_a_lost_clients_examples_gets_a_warning():
    totals = iter([140, 180, 140])
    audit = audit_of(federate(lambda sent, counts, model: np.dot(counts, sent) / next(totals), server=UNKNOWN))
    assert (audit.findings, "equals fedavg in round 1; in round 2" in "".join(audit.warnings)) == ([], True)
