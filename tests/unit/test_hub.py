"""Hub models and datasets, in tiny folders that the tests build."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import specs_of

from fltest import ConfigError, FLTestError
from fltest.config.data import source_of
from fltest.data.catalog import MODEL_FOLDER
from fltest.data.loading import data_key, load
from fltest.data.prepare import prepare
from fltest.tasks.models import build_model

transformers, tokenizers, datasets = map(pytest.importorskip, ("transformers", "tokenizers", "datasets"))

WORDS = ["<unk>", "<end>", "<pad>", "good", "bad", "very", "kettle"]
TEXTS = ["good", "very very bad kettle", "bad kettle", "very <end> good"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS = {"intermediate_size": 8, "num_key_value_heads": 2, "initializer_range": 0.5}
KEYS = {"model_name": "hf:./model", "max_tokens": 6}
TABLE = {"dataset": "t.csv", "test_dataset": "t.csv", "input_column": "text", "label_column": "label", **KEYS}


def save_tokenizer(folder, **tokens):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **tokens).save_pretrained(folder)


def save_model(folder, kind, **settings):
    sizes = {"vocab_size": len(WORDS), "d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8}
    config = transformers.AutoConfig.for_model(kind, **(sizes if kind == "xlnet" else SIZES | LAYERS), **settings)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "model")
    pd.DataFrame({"text": TEXTS, "label": [0, 1, 1, 0]}).to_csv(folder / "t.csv", index=False)


def built(folder, **keys):
    (spec,) = specs_of(folder, **keys)
    prepare(source_of(spec), folder / "prepared")
    x = torch.from_numpy(np.load(folder / "prepared" / "x_test.npy"))
    return build_model(spec, x.shape[1:], folder / "prepared").eval(), x


def assert_as_alone(model, x):
    rows = [torch.tensor([[WORDS.index(word) for word in text.split()]]) for text in TEXTS]
    torch.testing.assert_close(model(x), torch.cat([model.hub(input_ids=row).logits for row in rows]))


@pytest.mark.parametrize(
    ("kind", "settings", "tokens"),
    [
        ("llama", {"pad_token_id": 1, "eos_token_id": 1}, {"pad_token": "<pad>", "eos_token": "<end>"}),
        ("qwen2", {"eos_token_id": 1}, {"pad_token": "<pad>", "eos_token": "<end>"}),
        ("llama", {"eos_token_id": [0, 1]}, {"eos_token": "<end>"}),
        ("bert", {"pad_token_id": 0}, {"pad_token": "<pad>"}),
        ("xlnet", {"pad_token_id": 2}, {"pad_token": "<pad>"}),
    ],
    ids=["two paddings", "end is not padding", "list of ends", "encoder", "pools the last place"],
)
def test_a_padded_batch_gives_each_text_the_logits_that_it_gets_alone(tmp_path, kind, settings, tokens):
    save_model(tmp_path, kind, **settings)
    save_tokenizer(tmp_path / "words", **tokens)
    assert_as_alone(*built(tmp_path, **TABLE, tokenizer="hf:./words"))


def test_the_models_own_tokenizer_decides_the_padding_of_texts_and_of_ready_ids(tmp_path):
    save_model(tmp_path, "llama", eos_token_id=[1, 0])
    save_tokenizer(tmp_path / "model", pad_token="<pad>")
    model, x = built(tmp_path, **TABLE)
    assert_as_alone(model, x)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=[0, 1, 1, 0], x_test=x, y_test=[0, 1, 1, 0])
    assert_as_alone(*built(tmp_path, dataset="d.npz", **KEYS))


def test_without_a_tokenizer_the_first_end_token_pads(tmp_path):
    save_model(tmp_path, "llama", eos_token_id=[2, 0])
    x = np.array([([WORDS.index(word) for word in text.split()] + [2] * 5)[:6] for text in TEXTS])
    np.savez(tmp_path / "d.npz", x_train=x, y_train=[0, 1, 1, 0], x_test=x, y_test=[0, 1, 1, 0])
    assert_as_alone(*built(tmp_path, dataset="d.npz", **KEYS))


@pytest.mark.parametrize(("tokens", "message"), [({}, "no token to pad with"), ({"pad_token": "<new>"}, "that fits")])
def test_padding_that_cannot_work_is_refused(tmp_path, tokens, message):
    save_model(tmp_path, "llama")
    save_tokenizer(tmp_path / "model", **tokens)
    with pytest.raises(FLTestError, match=message):
        built(tmp_path, **TABLE)


@pytest.mark.parametrize("part", [MODEL_FOLDER, "words"])
def test_a_repositorys_own_code_is_refused_without_a_question(tmp_path, monkeypatch, part):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "no")
    save_model(tmp_path, "llama")
    save_tokenizer(tmp_path / "words", pad_token="<pad>")
    file, own = {
        MODEL_FOLDER: ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}),
        "words": (
            "tokenizer_config.json",
            {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
        ),
    }[part]
    (tmp_path / part / file).write_text(json.dumps(own))
    with pytest.raises(FLTestError, match="which FLTest never runs"):
        built(tmp_path, **TABLE, tokenizer="hf:./words")
    assert asked == []


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return lambda **keys: specs_of(tmp_path, dataset="./data", input_column="x", **keys)[0]


def rows(labels):
    return datasets.Dataset.from_dict({"x": [[0.5, 1.0]] * len(labels), "label": labels})


def test_a_subset_is_named_or_the_subsets_are_listed(tmp_path, dataset):
    (tmp_path / "data").mkdir()
    subsets = {"first": ["a", "b"], "second": ["a", "b", "c"]}
    for name, labels in subsets.items():
        rows(labels * 5).to_parquet(tmp_path / "data" / f"{name}.parquet")
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in subsets]
    (tmp_path / "data" / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for keys in ({}, {"dataset_subset": "third"}):
        with pytest.raises(ConfigError, match="set `dataset_subset` to one of first, second"):
            dataset(**keys)
    first, second = (dataset(dataset_subset=name) for name in subsets)
    assert (first.num_classes, second.num_classes) == (2, 3)
    assert first.run_id != second.run_id
    assert data_key(source_of(first)) != data_key(source_of(second))


@pytest.mark.parametrize("codes", [[101, 205, 990], [250.1, 401.9, 428.0], ["<0.1", "0.2", "0.4"], ["0.5", "1", "2"]])
def test_a_hub_datasets_codes_are_classes_only_if_the_task_says_so(tmp_path, dataset, codes):
    datasets.DatasetDict(train=rows(codes * 10)).save_to_disk(tmp_path / "data")
    with pytest.raises(ConfigError, match="`task: classification`"):
        dataset()
    assert dataset(task="classification").num_classes == 3


def test_hidden_test_labels_are_no_class(tmp_path, dataset):
    datasets.DatasetDict(train=rows([0, 1] * 5), test=rows([-1] * 3)).save_to_disk(tmp_path / "data")
    assert (dataset().num_classes, len(load(source_of(dataset())).arrays()["y_test"])) == (2, 2)
    with pytest.raises(ConfigError, match="has no subsets"):
        dataset(dataset_subset="first")
