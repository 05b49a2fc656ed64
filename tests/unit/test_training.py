import copy

import numpy as np
import pytest
import torch
from helpers import specs_of

from fltest import Examples, FLTestError
from fltest._base.arrays import conform
from fltest.config.data import source_of
from fltest.data.prepare import prepare
from fltest.data.source import Source
from fltest.tasks.data import Data
from fltest.tasks.learner import Learner, TrainingSettings
from fltest.tasks.partitions import partition

LABELS = np.arange(6000) % 10


def zeros(*shape):
    return Examples(np.zeros((2, *shape), np.float32), np.zeros(2, int))


def spec_of(**keys):
    return specs_of(**keys)[0]


@pytest.mark.parametrize("distribution", ["iid", "dirichlet", "pathological", "quantity"])
def test_shards_split_the_data_and_hold_while_clients_vary(distribution):
    shards = partition(LABELS, spec_of(data_distribution=distribution, dataset_partitions=20, num_clients=20))
    assert sorted(np.concatenate(shards)) == list(range(6000))
    fewer = partition(LABELS, spec_of(data_distribution=distribution, dataset_partitions=20, num_clients=2))
    assert np.array_equal(fewer[1], shards[1])
    assert (len(set(map(len, shards))) > 1) == (distribution in ("dirichlet", "quantity"))
    assert ({len(set(LABELS[shard])) for shard in shards} == {2}) == (distribution == "pathological")


def test_an_empty_client_is_named():
    with pytest.raises(FLTestError, match=r"leaves client \d+ empty"):
        partition(LABELS, spec_of(data_distribution="dirichlet", dirichlet_alpha=0.001))


@pytest.mark.parametrize(
    ("model", "size"),
    [("MLP", 132_490), ("LeNet", 61_706), ("LeNetBN", 61_750), ("ConvNet", 18_838), ("ResNet18", 11_175_370)],
)
def test_models_have_their_stated_layers(model, size):
    assert sum(p.numel() for p in Learner(spec_of(model_name=model), zeros(1, 32, 32)).parameters) == size
    colour = Learner(spec_of(model_name=model, dataset="cifar100"), zeros(3, 32, 32))
    assert colour.model(torch.zeros(2, 3, 32, 32)).shape == (2, 100)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_local_training_is_torch_optim_on_the_proximal_loss(optimizer):
    learner = Learner(
        spec_of(model_name="MLP", optimizer=optimizer, client_momentum=0.9, client_weight_decay=0.1), zeros(4)
    )
    model, anchor = copy.deepcopy(learner.model), copy.deepcopy(learner.model)
    x, y = torch.randn(8, 4), torch.arange(8)
    settings = TrainingSettings(lr=0.01, epochs=5, batch_size=8, proximal_mu=2.0)
    learner.train(Examples(x.numpy(), y.numpy()), settings, np.random.default_rng(0))
    extra = {"momentum": 0.9} if optimizer == "SGD" else {}
    stock = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01, weight_decay=0.1, **extra)
    for _ in range(5):
        stock.zero_grad()
        pull = sum(
            ((w - w0.detach()) ** 2).sum() for w, w0 in zip(model.parameters(), anchor.parameters(), strict=True)
        )
        (torch.nn.functional.cross_entropy(model(x), y) + 2.0 / 2 * pull).backward()
        stock.step()
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict())


def test_a_counter_is_rounded_and_not_truncated():
    assert conform({"n": np.array(0.99999)}, {"n": np.array(0)})["n"] == 1


def test_the_bundled_data_is_balanced_and_normalised(mini):
    data = Data(mini, spec_of(dataset_partitions=1, num_clients=1))
    x, y = data.shard(0)
    assert (x.shape, x.dtype, x.min(), x.max()) == ((6000, 1, 32, 32), np.float32, -1, 1)
    assert (np.bincount(y).tolist(), len(data.test.y)) == ([600] * 10, 1000)


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [
        ((28, 28), np.uint8, (1, 32, 32)),
        ((20, 24, 3), np.int64, (3, 32, 32)),
        ((3, 16, 16), np.float64, (3, 32, 32)),
        ((7,), np.float64, (7,)),
    ],
)
def test_a_users_arrays_are_read_in_each_usual_layout(shape, kind, expected, tmp_path):
    x, y = np.full((6, *shape), 255, kind), np.array([[0], [1], [2]] * 2)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    (spec,) = specs_of(tmp_path, dataset="d.npz", model_name="MLP", dataset_partitions=2, num_clients=2)
    prepare(source_of(spec), tmp_path)
    shard = Data(tmp_path, spec).shard(0).x
    assert (shard.shape[1:], spec.channels, spec.num_classes) == (expected, expected[0], 3)
    assert shard == pytest.approx(255 if kind is np.float64 else 1)


def test_torchvision_files_already_in_the_root_are_used(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(np.array([2051, 2, 28, 28], ">i4").tobytes() + b"\7" * 1568)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(np.array([2049, 2], ">i4").tobytes() + b"\3\4")
    prepare(Source(dataset="mnist", cache=str(tmp_path)), tmp_path / "out")
    assert np.load(tmp_path / "out" / "y_test.npy").tolist() == [3, 4]
    assert np.array_equal(np.load(tmp_path / "out" / "x_train.npy"), np.full((2, 1, 32, 32), 7))


def test_a_failed_download_names_the_files_and_the_folder(tmp_path, monkeypatch):
    import torchvision

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", (tmp_path / "absent.tar.gz").as_uri())
    with pytest.raises(FLTestError, match=f"Put data_batch_1, .* in {tmp_path}/cifar-10-batches-py"):
        prepare(Source(dataset="cifar10", cache=str(tmp_path)), tmp_path / "out")
    assert not (tmp_path / "out").exists()
