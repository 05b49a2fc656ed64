"""A checkpoint's objects as JSON and arrays."""

import json
from collections import deque

import numpy as np
import pytest
from helpers import specs_of

from fltest._base.rounds import Delivery, Layout, Reply, Round
from fltest.federation import checkpoint
from fltest.federation.plain_state import Decoder, Encoder
from fltest.judging.judge import Judge
from fltest.records.findings import Finding
from fltest.strategies import STRATEGIES
from fltest.trace.format import Header


def through_json(value, classes=None):
    encoder = Encoder(classes or {}, {})
    text = json.dumps(encoder.encode(value))
    return Decoder(classes or {}, {}, encoder.arrays.__getitem__).decode(json.loads(text))


def test_values_come_back_with_their_types_and_shared_ones_shared():
    finding, rng = Finding(round=1, stage="health", cause="non_finite", message=""), np.random.default_rng(1)
    plain = {1: (np.float32(2), {"a"}), (2, "b"): deque([float("inf")], 3), None: [True, 1, 1.0]}
    copy, first, second, generator = through_json([plain, finding, finding, rng], {"Finding": Finding})
    assert (repr(copy), first, generator.random()) == (repr(plain), finding, rng.random())
    assert first is second


@pytest.mark.parametrize("value", [print, Layout({}, []), np.array([print])])
def test_a_function_or_an_unlisted_class_cannot_be_stored(value):
    with pytest.raises(TypeError):
        through_json(value)


@pytest.mark.parametrize("data", [["object", "os.system", None], ["eval", ["1"]], ["given", "os"]])
def test_a_file_can_name_nothing_that_the_reader_does_not_list(data):
    with pytest.raises(KeyError):
        Decoder({}, {}, [].__getitem__).decode(data)


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_audit_of_every_strategy_can_be_stored(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FIRST_SECONDS", 0)
    (spec,), rng = specs_of(strategy=name, dataset="fashion_mnist_mini"), np.random.default_rng(0)
    strategy, model = spec.strategy.definition(""), {"w": np.ones(4, "f4")}
    judge = Judge(Header(dtypes={"w": "float32"}, trainable=["w"]), strategy)
    extras = dict.fromkeys(strategy.extra_names, np.array(1.0))
    replies = [Reply(client, {"w": rng.normal(size=4).astype("f4")}, 1.0, extras=extras) for client in range(10)]
    deliveries = [Delivery(client=client, node=str(client), told={}, received=model.copy) for client in range(10)]
    layout = Layout({"w": "float32"}, ["w"])
    judge.look_at(Round(number=1, model=model, layout=layout, replies=replies, deliveries=deliveries, result=model))
    stored = checkpoint.Checkpoint(tmp_path / "checkpoint.zip", tmp_path, spec, bool)
    stored.save(judge)
    assert stored.restore().audit() == judge.audit()
