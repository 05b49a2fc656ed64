import numpy as np
import pytest
from helpers import specs_of

from fltest import Examples
from fltest.attacks import MembershipInference
from fltest.tasks.hooks import _apply_to_update, apply_to_examples, hooks_for

RECEIVED = {"w": np.float32([1, 1]), "counter": np.array(5)}
TRAINED = {"w": np.float32([4, 5]), "counter": np.array(9)}
EXAMPLES = Examples(np.zeros((10, 1, 32, 32), np.float32), np.arange(10))


def hooks(client=0, round=1, **keys):
    return hooks_for(specs_of(**keys)[0], client, round)


def sent(**keys):
    weights = _apply_to_update(hooks(**keys), TRAINED, RECEIVED)
    assert (weights["counter"], weights["counter"].dtype, weights["w"].dtype) == (9, np.int64, np.float32)
    return weights["w"].tolist()


def entry(name, **params):
    return {"name": name, "params": params}


def test_update_attacks_and_defenses():
    assert sent(attacks=[entry("sign_flip", scale=2)]) == [-5, -7]
    assert sent(attacks=[{"name": "model_replacement", "target_clients": [0, 1]}]) == [16, 21]
    assert sent(attacks=[entry("model_replacement", target_round=2)]) == [4, 5]
    assert sent(attacks=[{"name": "sign_flip", "target_clients": [1]}]) == [4, 5]
    assert sent(defenses=["norm_clip"]) == pytest.approx([1.6, 1.8])
    assert sent(defenses=[entry("norm_clip", clip_norm=9)]) == [4, 5]
    assert 0 < np.abs(np.subtract(sent(defenses=["gradient_noise"]), [1.6, 1.8])).max() < 0.05


def test_attacks_come_in_order_and_before_defenses():
    assert sent(defenses=["norm_clip"], attacks=[entry("sign_flip", scale=9)]) == pytest.approx([0.4, 0.2])
    noise, flatten = "gaussian", entry("sign_flip", scale=0)
    assert sent(attacks=[noise, flatten]) == [1, 1] != sent(attacks=[flatten, noise])


def test_noise_is_derived_from_seed_client_and_round():
    places = [{}, {"client": 1}, {"round": 2}, {"seed": 1}, {"attacks": [entry("gaussian", seed=1)]}]
    draws = [tuple(sent(**{"attacks": ["gaussian"], **place})) for place in places]
    assert len(set(draws)) == len(places)
    assert tuple(sent(attacks=["gaussian"])) == draws[0]


def test_label_flip():
    assert apply_to_examples(hooks(attacks=["label_flip"]), EXAMPLES).y.tolist() == [*range(1, 10), 0]
    mapped = apply_to_examples(hooks(attacks=[entry("label_flip", mapping={1: 7})]), EXAMPLES)
    assert mapped.y.tolist() == [0, 7, *range(2, 10)]


def test_backdoor_patches_its_share_and_leaves_the_shard_clean():
    x, y = apply_to_examples(hooks(attacks=[entry("backdoor", target_label=3)]), EXAMPLES)
    infected = x.any(axis=(1, 2, 3))
    assert (infected.sum(), x.sum(), x[infected][..., -4:, -4:].sum()) == (3, 48, 48)
    assert (y[infected] == 3).all()
    assert (y[~infected] == EXAMPLES.y[~infected]).all()
    assert not EXAMPLES.x.any()


def test_membership_auc():
    score = MembershipInference().score(np.array([1.0, 2.0]), np.array([2.0, 5.0]))
    assert score == {"membership_inference_auc": 0.875, "membership_loss_gap": 2}
