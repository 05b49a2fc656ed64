"""A large model gets the verdict that it would get whole, and what is held of it takes no memory."""

import copy
import gc
import shutil
import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.common import FitIns, ndarrays_to_parameters
from helpers import specs_of
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.numpy import save_file
from test_earned import ROUNDS, WRONG, a_round, by_formula, equal_weights, outcome

from fltest._base.mapped import LARGEST_HELD, spilled
from fltest._base.rounds import Delivery, Layout, Reply, Round
from fltest.diagnosis import parts
from fltest.federation import checkpoint
from fltest.federation.formula import FormulaAggregator
from fltest.frameworks.flower.app.kept import store_tensors
from fltest.frameworks.flower.app.messages import Legacy, arrays_in
from fltest.judging.judge import Judge
from fltest.strategies import STRATEGIES
from fltest.trace.format import Header, Server
from fltest.trace.tensors import TensorFolder

ELEMENTWISE = [name for name, one in STRATEGIES.items() if one.is_elementwise and one.timing == "rounds"]


def in_parts(sample=20):
    return patch.multiple(parts, LARGEST_WHOLE=10, SAMPLE_SIZE=0, LEAST_SAMPLED=sample, CHUNK=16)


@pytest.mark.parametrize("name", ELEMENTWISE)
@settings(max_examples=30)
@given(round=ROUNDS, wrong=st.sampled_from([None, *WRONG]))
def test_in_parts_a_round_fails_exactly_if_it_fails_whole(name, round, wrong):
    strategy = STRATEGIES[name]()
    with np.errstate(all="ignore"):
        result = WRONG[wrong](strategy, round) if wrong else by_formula(strategy, round)
        whole = outcome(strategy, round, result).status
        with in_parts():
            found = outcome(strategy, round, result).status
    assert (found == "FAIL") == (whole == "FAIL")
    assert found != "PASS" or whole == "PASS"


def test_the_sample_names_the_cause():
    strategy, round = STRATEGIES["fedavg"](), a_round()
    with in_parts():
        assert outcome(strategy, round, by_formula(strategy, equal_weights(round))).evidence["cause"] == "unweighted"


def delivered(round):
    clients = [reply.client for reply in round.replies]
    sent = [Delivery(client=one, node=str(one), told={}, received=lambda: round.model) for one in clients]
    return replace(round, deliveries=sent)


def judged(strategy, rounds, wrong_at=None):
    """Run correct rounds, but for one element of the last."""
    round = a_round()
    server = FormulaAggregator(strategy, round.model, round.layout, 0, population=7, drawn=7)
    judge = Judge(Header(dtypes=dict(round.layout.dtypes)), strategy)
    for number in range(1, rounds + 1):
        replies = [replace(one, arrays=one.arrays | {"w": one.arrays["w"] / number}) for one in round.replies]
        right = server.aggregate(replies)
        result = right | {"w": right["w"] + np.float32(0.01) * (np.arange(60) == wrong_at) * (number == rounds)}
        judge.look_at(delivered(replace(round, number=number, replies=replies, result=result)))
        round = replace(round, model=result)
    return judge, right


@pytest.mark.parametrize("name", ["fedavg", "fedadam", "median"])
def test_one_wrong_element_fails_wherever_it_is(name):
    with in_parts(sample=4):
        assert judged(STRATEGIES[name](), 3)[0].audit().finding is None
        for place in range(0, 60, 7):
            judge, right = judged(STRATEGIES[name](), 3, wrong_at=place)
            finding = judge.audit().finding
            assert (finding.round, finding.tensor) == (3, "w")
            assert finding.error == pytest.approx(0.01, rel=1e-3)
            assert judge.expected["w"] == pytest.approx(right["w"], abs=1e-6)


def test_the_expected_model_is_kept_where_an_excluded_reply_was_counted():
    strategy, round = STRATEGIES["fedavg"](), a_round()
    first, *others = round.replies
    judge = Judge(Header(dtypes=dict(round.layout.dtypes)), strategy)
    with in_parts():
        judge.look_at(
            replace(round, replies=[replace(first, status="excluded"), *others], result=by_formula(strategy, round))
        )
        assert judge.audit().finding.cause == "excluded_reply_counted"
        assert judge.expected["w"] == pytest.approx(by_formula(strategy, replace(round, replies=others))["w"], abs=1e-6)


@pytest.mark.parametrize("name", ["fedavg", "median", "krum"])
def test_a_large_server_without_a_claim_is_recognised(name):
    round = a_round()
    judge = Judge(Header(dtypes=dict(round.layout.dtypes), server=Server(definition=None, claims_definition=False)))
    with in_parts(sample=50):
        judge.look_at(replace(round, result=by_formula(STRATEGIES[name](), round)))
    assert any(note.endswith(f"it equals {name}") for note in judge.audit().notes)


def test_the_sample_of_a_transposed_tensor_is_the_sample_transposed():
    tensor = np.arange(90_000).reshape(300, 300)
    sample = parts.thinned({"one": tensor, "other": tensor.T}, tensors=100)
    assert sample["one"].size < tensor.size / 50
    assert np.array_equal(sample["one"].T, sample["other"])


def test_judging_twelve_replies_takes_less_memory_than_two_models():
    rng = np.random.default_rng(0)
    model, *sent = (spilled({"w": rng.random((2**12, 2**10 + 1), np.float32)}) for _ in range(13))
    replies = [Reply(client, arrays, 1.0 + client) for client, arrays in enumerate(sent)]
    round = Round(number=1, model=model, layout=Layout({"w": "float32"}, ["w"]), replies=replies)
    round = replace(round, result={"w": round.combine("w", round.shares).astype(np.float32)})
    judge = Judge(Header(dtypes={"w": "float32"}), STRATEGIES["fedavg"]())
    tracemalloc.start()
    judge.look_at(delivered(round))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < judge.audit().error_over_bound[1] <= 1
    assert peak < 2 * model["w"].nbytes


def large(seed=0):
    return np.random.default_rng(seed).random(LARGEST_HELD // 2)


def test_spilled_arrays_are_copies_that_hold_no_descriptor_and_share_equal_content():
    array, descriptors = large(), psutil.Process().num_fds()
    first = spilled({"a": array, "nested": [np.arange(3), array.reshape(2, -1).T]})
    array[1] += 1  # no fingerprint sees it
    changed, again = spilled(array), spilled(large())
    assert np.array_equal(first["a"], large()) and np.array_equal(first["nested"][1], large().reshape(2, -1).T)
    assert np.array_equal(changed, array) and np.array_equal(again, large())
    assert np.shares_memory(spilled(large()), again) and not first["a"].flags.writeable
    assert psutil.Process().num_fds() == descriptors
    del first, changed
    gc.collect()
    assert np.array_equal(again, large())


def test_a_folder_tells_large_tensors_apart_that_differ_in_one_element_or_in_their_shape(tmp_path):
    folder, array = TensorFolder(tmp_path), large()
    arrays = [array, array + (np.arange(array.size) == 1), array.reshape(2, -1), array > 0.5, array.copy()]
    keys = [folder.put([one])[0] for one in arrays]
    assert len(set(keys)) == 4 and keys[0] == keys[-1]
    read = [TensorFolder(tmp_path).tensor(key) for key in keys]
    (tmp_path / "usual").touch()
    assert folder.file_of(keys[0]).stat().st_mode == (tmp_path / "usual").stat().st_mode
    save_file({"0": array}, folder.file_of(keys[0]), {"format": "pt"})  # as another writer may leave it
    assert np.array_equal(TensorFolder(tmp_path).tensor(keys[0]), array)
    shutil.rmtree(tmp_path)
    assert all(one.dtype == other.dtype and np.array_equal(one, other) for one, other in zip(read, arrays, strict=True))
    assert folder.put([array]) == keys[:1] and folder.file_of(keys[0]).exists()


def test_a_kept_state_gives_back_every_byte():
    columns = np.asfortranarray(large(1).reshape(4, -1))
    arrays = {"rows": large(), "columns": columns, "count": np.array(3), "none": np.zeros((0, 2))}
    record = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    record["raw"] = Array("other", (5,), "custom", b"bytes")
    kept = copy.deepcopy(state := RecordDict({"model": record}))
    store_tensors(kept, spilled)
    assert not isinstance(kept["model"]["rows"].data, bytes)
    assert {name: one.data for name, one in copy.deepcopy(kept)["model"].items()} == {
        name: one.data for name, one in state["model"].items()
    }
    assert np.array_equal(arrays_in(record)["columns"], columns)


@pytest.mark.parametrize("wrapped", [copy.copy, OmegaConf.structured], ids=["plain", "as Hydra hands it on"])
def test_a_kept_message_of_the_legacy_api_gives_back_its_model(wrapped):
    parameters = ndarrays_to_parameters([large(), np.arange(3)])
    kept = Legacy("train", FitIns(wrapped(parameters), {}))
    store_tensors(kept, spilled)
    again = copy.deepcopy(kept).payload.parameters
    assert (list(again.tensors), type(again)) == (parameters.tensors, type(wrapped(parameters)))


def test_the_audit_of_a_large_model_can_be_stored_in_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FIRST_SECONDS", 0)
    (spec,) = specs_of(strategy="fedadam", dataset="fashion_mnist_mini")
    with in_parts():
        judge = judged(spec.strategy.definition(""), 2, wrong_at=3)[0]
    (stored := checkpoint.Checkpoint(tmp_path / "checkpoint.zip", tmp_path, spec, bool)).save(judge)
    assert stored.restore().audit() == judge.audit()
