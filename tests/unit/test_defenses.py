import numpy as np
import pytest

from fltest._base.hooks import Spread, Turn
from fltest.attacks import ATTACKS
from fltest.attacks.colluding import largest_z
from fltest.defenses import DEFENSES
from fltest.defenses.fldetector import hessian_times, suspects


def turn(client=0, **private):
    rng = np.random.default_rng(0)
    return Turn(client=client, round=1, num_clients=3, num_attackers=1, num_classes=10, rng=rng, **private)


def test_masks_hide_each_model_and_cancel_in_the_weighted_mean():
    model, counts, masks = (
        {"w": np.ones(5000), "steps": np.array(7)},
        {0: 1, 4: 2, 9: 5},
        DEFENSES["secure_aggregation"](mask_scale=3),
    )
    turns = [turn(client, _weight=count, _peers=counts.keys) for client, count in counts.items()]
    sent = [masks.update(model, {**model, "w": np.zeros(5000)}, one) for one in turns]
    assert np.average([one["w"] for one in sent], axis=0, weights=[1, 2, 5]) == pytest.approx(model["w"], abs=1e-12)
    assert [one["steps"] for one in sent] == [7] * 3
    assert turns[1]._metrics["secagg_mask_to_update_ratio"] == pytest.approx(3 * 2**0.5 / 2, rel=0.05)


def test_the_colluders_z_is_the_papers():
    assert largest_z(50, 24) == pytest.approx(1.43, abs=0.005)
    assert largest_z(10, 2) == largest_z(2, 1) == 0


def test_colluders_stay_within_the_honest_spread():
    spread = Spread({"w": np.array([1.0, 1, 1])}, {"w": np.array([2.0, 2, 0])}, 2)
    own, known = {"w": np.array([9.0, 0, 5])}, turn(_honest=lambda: spread, _peers=lambda: range(3))
    assert ATTACKS["little_is_enough"](z=1.5).update(own, own, known)["w"].tolist() == [-2, -2, 1]
    assert ATTACKS["little_is_enough_cropped_backdoor"](z=1.5).update(own, own, known)["w"].tolist() == [4, 0, 1]


def test_a_nan_and_an_inflated_count():
    model = {"bias": np.zeros(2), "w": np.zeros((3, 3))}
    assert [np.isnan(one).sum() for one in ATTACKS["nan"](count=4).update(model, model, turn()).values()] == [0, 4]
    assert ATTACKS["inflated_count"](factor=2.5).claimed(10) == 25


def test_lbfgs_recovers_a_quadratics_hessian_from_conjugate_steps():
    steps, hessian = np.array([[1.0, 0], [0, 2]]), np.diag([2.0, 5])
    assert hessian_times(np.array([3.0, 1]), steps, steps @ hessian) == pytest.approx([6, 5])


def test_the_gap_statistic_splits_two_clusters_and_not_one():
    rng = np.random.default_rng(0)
    assert suspects(np.array([1, 9, 1.1, 0.9, 1.2, 9.1, 1]), 10, 20, rng).nonzero()[0].tolist() == [1, 5]
    assert not suspects(np.linspace(1, 2, 12), 10, 20, rng).any()
