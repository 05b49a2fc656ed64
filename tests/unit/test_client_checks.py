"""The checks of clients, on a small trace in memory and clients that are one function."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from fltest.apps.claims import claim_of
from fltest.checks._observation import Observation, Rows
from fltest.checks._replay import Answer, NoReplayError, Reordering, Sequel, Setting
from fltest.checks.reply_order import ReplyOrder
from fltest.judging.judge import judge_clients
from fltest.records.findings import Audit
from fltest.trace.format import MODEL, Header
from fltest.trace.memory import MemoryTrace

START = {"w": np.ones(400)}
OWN_DATA, MODEL_USED = "each client has its own data", "the global model is used"
STD, NOISE_STD, CLIP_NORM = 0.25, 0.1, 2.0


class Sites:
    """Each client pulls the model towards the mean of its rows. A keyword replaces one part of that."""

    weight_name, weight_may_count_steps = "num-examples", False
    evaluates_in_training = starts_afresh = sites_hold_their_own_files = False
    shared_in_simulation = None

    def __init__(self, shard=int, start=lambda w: w, rate=float, count=int, evaluated=lambda w: w, clients=5):
        self.shard, self.start, self.rate, self.count, self.evaluated = shard, start, rate, count, evaluated
        self.trace = MemoryTrace()
        self.trace.start(Header(dtypes={"w": "float64"}), START)
        for client in range(clients):
            for kind in ("own_train", "own_evaluate"):
                answer = self.answer(client, kind, START, {})
                entry = answer.entry(client, kind, place="client.py, train")
                self.trace.add_call(1, entry, {MODEL: START}, {MODEL: answer.arrays})

    def answer(self, client, kind, model, settings):
        rows = np.random.default_rng(self.shard(client)).normal(size=(40 + 8 * self.shard(client), 400))
        if kind == "own_evaluate":
            loss = np.mean((self.evaluated(model["w"]) - rows[:7]) ** 2)
            return Answer(arrays={}, weight=7, metrics={"loss": float(loss)}, observation=Observation(lengths={7}))
        start, seen = (
            self.start(model["w"]),
            Rows(len(rows), len(rows) // 8, Counter(hash(row.tobytes()) for row in rows)),
        )
        trained = start + self.rate(settings.get("lr", 0.1)) * (rows.mean(axis=0) - start)
        observation = Observation(trained=seen, training_sets={len(rows)})
        return Answer(arrays={"w": trained}, weight=self.count(len(rows)), metrics={}, observation=observation)

    def settings(self, call):
        return {"lr": Setting(0.1)}

    def has_state(self, call):
        return False

    def replay(self, call, change):
        return self.answer(call.client, call.entry.kind, change.records.get(MODEL, call.received), change.settings)


def verdicts(sites):
    return {one.name: one for one in judge_clients(sites.trace, sites)}


def causes(found):
    return [one.cause for one in found.values() if one.status == "FAIL"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"rate": lambda lr: 0}, "update_not_sent"),
        ({"shard": lambda client: min(client, 3)}, "same_data"),
        ({"count": lambda rows: rows // 8}, "wrong_example_count"),
        ({"start": np.zeros_like}, "global_model_ignored"),
        ({"evaluated": np.zeros_like}, "evaluation_ignores_model"),
        ({"rate": lambda lr: 0.1}, "setting_ignored"),
    ],
)
def test_a_fault_is_named_alone_with_its_place(fault, cause):
    found = verdicts(Sites(**fault))
    assert causes(found) == [cause]
    assert [one.finding.place for one in found.values() if one.finding] == ["client.py, train"]


def test_right_clients_pass_and_each_verdict_says_of_whom_it_speaks():
    found = verdicts(Sites())
    assert causes(found) == []
    assert (found[OWN_DATA].status, found[OWN_DATA].clients) == (
        "PASS",
        None,
    )
    assert (found[MODEL_USED].status, found[MODEL_USED].clients) == ("PASS", [2])


def test_steps_may_be_the_weight_of_an_algorithm_of_its_own():
    sites = Sites(count=lambda rows: rows // 8)
    found = {one.name: one for one in judge_clients(sites.trace, sites, Audit(laws="its own"))}
    assert (causes(found), "the number of batches" in found["the weight counts the examples"].warning) == ([], True)


def test_twins_are_found_wherever_they_are():
    assert "clients 3 and 4" in verdicts(Sites(shard=lambda client: min(client, 3)))[OWN_DATA].message
    many = verdicts(Sites(shard=lambda client: 17 if client == 29 else client, clients=30))
    assert "clients 17 and 29" in many[OWN_DATA].message
    assert len(verdicts(Sites(clients=30))[OWN_DATA].clients) == 16


def test_without_a_replay_only_what_the_trace_shows_is_judged():
    found = {one.name: one for one in judge_clients(Sites(rate=lambda lr: 0).trace, NoReplayError("it is stored"))}
    assert causes(found) == ["update_not_sent"]
    assert {one.status for one in found.values() if not one.cause} == {"SKIP"}
    assert all(one.how for one in found.values() if not one.cause)


class Boosters(Sites):
    """The model is bytes, as a booster's trees are. `kept` gives what a client makes of them."""

    def __init__(self, kept):
        self.kept, self.trace = kept, MemoryTrace()
        self.trace.start(Header(dtypes={"trees": "uint8"}), {"trees": np.zeros(9, np.uint8)})
        for round, client, kind in itertools.product((1, 2), range(2), ("own_train", "own_evaluate")):
            answer = self.answer(client, kind, model := {"trees": np.full(9, round, np.uint8)}, {})
            self.trace.add_call(round, answer.entry(client, kind), {MODEL: model}, {MODEL: answer.arrays})

    def answer(self, client, kind, model, settings):
        trees, seen = self.kept(model["trees"]), Observation(lengths={40 + client})
        if kind == "own_evaluate":
            return Answer(arrays={}, weight=40 + client, metrics={"loss": float(trees.mean())}, observation=seen)
        return Answer(arrays={"trees": trees + 10 + client}, weight=40 + client, metrics={}, observation=seen)

    def settings(self, call):
        return {}


def test_a_model_of_bytes_is_replaced_only_by_others_that_were_sent():
    def statuses(kept):
        found = verdicts(Boosters(kept))
        return [found[name].cause or found[name].status for name in (MODEL_USED, "evaluation uses the model")]

    assert statuses(np.copy) == ["PASS", "PASS"]
    assert statuses(np.zeros_like) == ["global_model_ignored", "INCONCLUSIVE"]


def sequel(*sent, printed=()):
    return Sequel({"means": np.array(sent, float)} if sent else {}, list(printed))


@pytest.mark.parametrize(
    ("first", "again", "other", "alike", "status"),
    [
        (sequel(1, 2), sequel(1, 2), sequel(1, 2), sequel(5, 6), "PASS"),
        (sequel(1, 2), sequel(1, 2), sequel(1, 3), sequel(5, 6), "FAIL"),
        (sequel(1, 2), sequel(1, 2), sequel(2, 1), sequel(5, 6), "INCONCLUSIVE"),  # a list of the replies
        (sequel(1, 2), sequel(1, 4), sequel(1, 3), sequel(5, 6), "INCONCLUSIVE"),  # a random server
        (sequel(1, 2), sequel(1, 2), sequel(1, 2), sequel(1, 2), "SKIP"),  # it does not come from the replies
        (*[sequel(printed=[7])] * 3, sequel(printed=[8]), "PASS"),
        (*[sequel(printed=[7])] * 2, *[sequel(printed=[8])] * 2, "INCONCLUSIVE"),
    ],
)
def test_only_what_a_server_sends_shows_that_the_order_of_replies_matters(first, again, other, alike, status):
    clients = SimpleNamespace(reorderings=lambda: [Reordering(1, first, again, other, alike)])
    (verdict,) = ReplyOrder().verdicts([], SimpleNamespace(clients=clients))
    assert (verdict.status, verdict.cause) == (status, "order_dependent" if status == "FAIL" else None)


def scale_mod(reply):
    return reply / STD


def noise_level_mod(reply):
    return reply, NOISE_STD


def _perturbed(reply):
    return reply + np.random.normal(0, 1)


def noise_mod(reply):
    return _perturbed(reply)


class GaussianRelease:
    def __call__(self, reply):
        return private_mod(reply)


def building_mod(reply):
    return GaussianRelease()(reply)


def private_mod(reply):
    return [one + np.random.normal(0, NOISE_STD) for one in reply]


@pytest.mark.parametrize(
    ("mod", "claims_noise"),
    [(building_mod, True), (scale_mod, False), (noise_level_mod, False), (noise_mod, True), (private_mod, True)],
)
def test_a_name_alone_claims_no_noise(mod, claims_noise):
    assert bool((claim := claim_of(mod, {})) and claim.adds_noise) == claims_noise


def clip_stats_mod(update):
    print(np.linalg.norm(update) > CLIP_NORM, np.linalg.norm(update) / CLIP_NORM)


def dp_and_log_mod(update):
    return [one * min(1, CLIP_NORM / np.linalg.norm(update)) for one in update]


def per_layer_mod(update):
    return dp_and_log_mod(update)


@pytest.mark.parametrize(
    ("mod", "may_only_watch", "is_per_tensor"),
    [(clip_stats_mod, True, False), (dp_and_log_mod, False, False), (per_layer_mod, False, True)],
)
def test_a_norm_is_found_wherever_the_code_uses_it(mod, may_only_watch, is_per_tensor):
    claim = claim_of(mod, {})
    assert (claim.clip_norm, claim.may_only_watch, claim.is_per_tensor) == (CLIP_NORM, may_only_watch, is_per_tensor)
