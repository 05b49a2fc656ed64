"""Tables, regression, tokens, hub models and users' own tasks, in real cells."""

import shutil

import numpy as np
import pytest
from helpers import APART, EXAMPLES, assert_passes, case, specs_of, sums
from PIL import Image

from fltest import ConfigError
from fltest.config.data import source_of
from fltest.core.config import load_config
from fltest.core.orchestrator import expand_run_specs
from fltest.data.loading import data_key, load
from fltest.tasks.supervised import SupervisedTask

DATA = EXAMPLES / "data"
PATIENTS = {"dataset": "patients.csv", "label_column": "relapse", "data_distribution": "iid", "dataset_partitions": 3}
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] . is a wonderful excellent delight superb awful broken waste terrible"


def example(name):
    return expand_run_specs(load_config(DATA / f"{name}.yaml"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA, tmp_path / "my data")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder with a small BERT, in the hub's layout."""
    transformers = pytest.importorskip("transformers")
    folder = shutil.copytree(DATA, tmp_path_factory.mktemp("hub") / "data")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=5000, **sizes)).save_pretrained(folder / "bert")
    (folder / "bert" / "vocab.txt").write_text("\n".join(WORDS.split()))
    return folder


@pytest.mark.parametrize(
    ("name", "metric", "low", "high"),
    [("sites", "accuracy", 0.8, 1), ("regression", "r2", 0.7, 1), ("own_task", "mse", 0, 0.2)],
)
def test_an_example_learns_alike_on_three_frameworks(cell, name, metric, low, high):
    records = [cell.of_spec(spec) for spec in example(name)[:3]]
    assert [record.framework for record in records] == ["reference", "flwr", "nvflare"]
    for record in records:
        assert_passes(record)
        assert low < record.final[metric] <= high
        assert sums(record) == pytest.approx(sums(records[0]), abs=1e-4)


def test_errors_are_in_the_targets_own_unit(cell, folder):
    spec = example("regression")[0]
    final = cell.of_spec(spec).final
    assert final["r2"] == pytest.approx(1 - final["mse"] / load(source_of(spec)).arrays()["y_test"].var(), rel=1e-4)
    assert final["mae"] ** 2 < final["mse"] < final["my_task.py:worst_error"] ** 2
    assert "accuracy" not in final


@pytest.mark.parametrize("framework", [case(name, name) for name in ("flwr_legacy", *APART)])
def test_an_own_task_runs_on_the_other_backends(cell, framework):
    keys = {"task": "my_task.py:Forecast", "num_clients": 3, "num_rounds": 2, "engine": "inprocess"}
    ours, theirs = map(cell.of_spec, specs_of(DATA, **keys, runs=["reference", framework]))
    assert_passes(theirs)
    assert (sums(theirs), list(theirs.imported)) == (pytest.approx(sums(ours), abs=1e-4), ["my_task.py"])


def test_a_proximal_term_reaches_a_users_own_loop(cell):
    strategies = ["fedavg", *({"name": "fedprox", "params": {"mu": mu}} for mu in (0, 5))]
    specs = specs_of(DATA, task="my_task.py:Forecast", num_clients=2, num_rounds=1, strategy=strategies)
    plain, without, pulled = (cell.of_spec(spec).final["weights_digest"] for spec in specs)
    assert plain == without != pulled


def test_token_ids_and_native_images_keep_their_type_and_shape(cell, tmp_path):
    (tmp_path / "m.py").write_text(
        "from torch import nn\n"
        "def bag(channels, classes): return nn.Sequential(nn.EmbeddingBag(50, 8), nn.Linear(8, classes))\n"
        "def flat(channels, classes): return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, classes))\n"
    )
    x = np.random.default_rng(0).integers(0, 50, (300, 12))
    np.savez(tmp_path / "d.npz", x_train=x, y_train=x[:, 0] > 24, x_test=x, y_test=x[:, 0] > 24)
    assert_passes(cell(folder=tmp_path, dataset="d.npz", model_name="m.py:bag", data_distribution="iid"))
    assert_passes(cell(folder=tmp_path, image_size="native", model_name="m.py:flat"))


def test_a_users_loss_trains_as_torchs_own(cell, folder):
    (folder / "m.py").write_text("import torch\ndef loss(a, b): return torch.nn.functional.cross_entropy(a, b)\n")
    own, stock, other = (
        cell(folder=folder, **PATIENTS, loss_fn=name).final for name in ("m.py:loss", "cross_entropy", "MSELoss")
    )
    assert own["weights_digest"] == stock["weights_digest"] != other["weights_digest"]
    assert own["loss"] == pytest.approx(stock["loss"])


@pytest.mark.parametrize(
    ("key", "expected"),
    [("model_name", "(channels, classes)"), ("loss_fn", "(output, target)"), ("metrics", "(outputs, targets)")],
)
def test_a_wrong_signature_is_told_the_right_one(cell, folder, key, expected):
    (folder / "m.py").write_text("def mine(x): pass\n")
    assert expected in cell(folder=folder, **PATIENTS, **{key: "m.py:mine"}).error


def test_lora_trains_and_sends_the_adapters_and_the_head_alone(cell, hub):
    keys = {"dataset": "reviews.csv", "input_column": "text", "label_column": "verdict", "model_name": "hf:./bert"}
    keys |= {"lora": {"rank": 2}, "dataset_partitions": 2, "num_clients": 2, "num_rounds": 2, "engine": "inprocess"}
    specs = specs_of(hub, **keys, max_tokens=12, client_lr=0.5, runs=["reference", "flwr"])
    ours, theirs = map(cell.of_spec, specs)
    assert_passes(theirs)
    assert sums(theirs) == pytest.approx(sums(ours), abs=1e-4)
    assert len(set(sums(ours))) == 2
    sent = SupervisedTask(specs[0], cell.root / data_key(source_of(specs[0])), hub).initial
    assert sum(array.size for array in sent.values()) == 2 * (5 * (16 + 16) + 2 * (16 + 32)) + (16 * 2 + 2)
    before = data_key(source_of(specs[0]))
    (hub / "bert" / "vocab.txt").write_text("\n".join([*WORDS.split(), "kettle"]))
    assert data_key(source_of(specs[0])) != before


def test_named_hub_datasets_are_read_from_their_local_folders(hub, tmp_path):
    datasets = pytest.importorskip("datasets")
    pixels = [Image.fromarray(np.full((28, 28), row, np.uint8)) for row in range(30)]
    writers = {"image": pixels, "character": [0, 1, 2] * 10, "writer_id": ["f1"] * 20 + ["f2"] * 10}
    femnist = datasets.Dataset.from_dict(writers).class_encode_column("character")
    datasets.DatasetDict(train=femnist).save_to_disk(tmp_path / "femnist")
    (spec,) = specs_of(dataset="femnist", dataset_cache_path=str(tmp_path), data_distribution="natural")
    arrays = load(source_of(spec)).arrays()
    assert (spec.num_clients, spec.num_classes, arrays["x_train"].shape) == (2, 3, (24, 1, 32, 32))
    assert np.array_equal(arrays["client_train"], arrays["x_train"][:, 0, 0, 0] >= 20)
    news = datasets.Dataset.from_dict({"text": ["a delight", "awful"], "label": [1, 0]})
    datasets.DatasetDict(train=news, test=news.select([1])).save_to_disk(tmp_path / "ag_news")
    keys = {"dataset": "ag_news", "dataset_cache_path": str(tmp_path), "max_tokens": 5}
    (spec,) = specs_of(hub, **keys, model_name="hf:./bert")
    assert load(source_of(spec)).arrays()["x_test"].tolist() == [[2, 12, 3, 0, 0]]
    with pytest.raises(ConfigError, match="is text, so name one"):
        specs_of(hub, **keys)
