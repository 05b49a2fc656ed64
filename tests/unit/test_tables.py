"""Tables as people save them: the clean file's arrays, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
from helpers import specs_of

from fltest import ConfigError
from fltest.config.data import data_notices, source_of
from fltest.data.loading import load

ROWS = [
    [["north", "south", "côte"][row % 3], f"{30 + row}", f"{row * 101.25:.2f}", "ab"[row % 2], ["no", "yes"][row > 9]]
    for row in range(20)
]
HEADER = ["site", "age", "marker", "kind", "relapse"]
CLEAN = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
KEYS = {"label_column": "relapse", "partition_column": "site", "data_distribution": "natural"}


@pytest.fixture
def read(tmp_path_factory):
    def read(content, **keys):
        folder = tmp_path_factory.mktemp("table")
        (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        (spec,) = specs_of(folder, dataset="t.csv", **KEYS | keys)
        return spec, load(source_of(spec)).arrays()

    return read


def test_numbers_are_standardised_on_the_training_rows_and_texts_encoded(read):
    spec, arrays = read(CLEAN)
    assert (spec.num_clients, spec.channels, spec.num_classes, spec.model_name) == (3, 4, 2, "MLP")
    x, tested = arrays["x_train"], arrays["x_test"]
    assert (len(x), len(tested)) == (16, 4)
    assert (x[:, 0].mean(), x[:, 0].std()) == pytest.approx((0, 1), abs=1e-6)
    rows = np.argsort(np.concatenate([x, tested])[:, 0])
    whole = {key: np.concatenate([arrays[f"{key}_train"], arrays[f"{key}_test"]])[rows] for key in ("x", "y", "client")}
    assert whole["y"].tolist() == [0] * 10 + [1] * 10
    assert whole["x"][:, 1:3].tolist() == [[1, 0], [0, 1]] * 10
    assert whole["client"].tolist() == ([1, 2, 0] * 7)[:20]
    assert not np.array_equal(read(CLEAN, partition_seed=1)[1]["x_test"], tested)


@pytest.mark.parametrize(
    "content",
    [
        GERMAN,
        "\ufeffExport of May;;;;\n;;;;\n" + GERMAN + ";;;;\n\n",
        GERMAN.replace(";1012,50;", ";1.012,50;"),
        CLEAN.replace(",1012.50,", ',"1,012.50",'),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace(",", ", ").replace("\n", " \n\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.upper(),
        CLEAN.replace("yes", "Yes", 1).replace("ô", "o\u0302", 1),
        "".join(",".join(row[::-1]) + "\n" for row in [HEADER, *ROWS]),
        pd.DataFrame(ROWS, columns=HEADER).to_csv(),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_file_as_it_is_saved_gives_the_clean_files_arrays(read, content):
    np.testing.assert_equal(read(content)[1], read(CLEAN)[1])


def test_parquet_and_a_test_file(read, tmp_path):
    table = pd.DataFrame(ROWS, columns=HEADER).astype({"age": int, "marker": float})
    table.to_parquet(tmp_path / "t.parquet")
    (spec,) = specs_of(tmp_path, dataset="t.parquet", **KEYS)
    np.testing.assert_equal(load(source_of(spec)).arrays(), read(CLEAN)[1])
    table[:2].assign(age=1000).to_csv(tmp_path / "later.csv", index=False)
    (spec,) = specs_of(tmp_path, dataset="t.parquet", test_dataset="later.csv", **KEYS)
    arrays = load(source_of(spec)).arrays()
    assert (len(arrays["x_train"]), arrays["y_test"].tolist()) == (20, [0, 0])
    assert arrays["x_test"][:, 0] == pytest.approx((1000 - 39.5) / np.arange(20).std())


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN.replace(",32,", ",,"), {}, "line 4: column 'age' is empty"),
        (CLEAN.replace(",32,", ",N/A,"), {}, "line 4: column 'age' has 'N/A', and a missing value"),
        (CLEAN.replace(",32,", ",3 years,"), {}, "line 4: column 'age' has '3 years', which is no number"),
        (CLEAN.replace("south,31", ",31"), {}, "line 3: column 'site' is empty"),
        (CLEAN.replace(",yes", ",?", 1), {}, "line 12: column 'relapse' has '\\?'"),
        (CLEAN.replace(",a,", "%,a,").replace(",b,", "%,b,"), {}, "line 2: column 'marker' .* a unit"),
        (CLEAN.replace(",a,", ",1/2/2024,").replace(",b,", ",2/2/2024,"), {}, "column 'kind' .* a date"),
        ("site;x;relapse\na;1,234;no\nb;2,500;yes\n", {}, "line 2: column 'x' .* decimals or thousands"),
        (CLEAN.replace("kind", "Age"), {}, "two columns named 'age'"),
        (CLEAN.encode("cp1252"), {}, "not in UTF-8"),
        (CLEAN, {"label_column": "relaps"}, "no column 'relaps'.*relapse"),
        (CLEAN, {"label_column": None}, "name its `label_column`"),
        (CLEAN, {"label_column": "age"}, "may be amounts or classes"),
        (CLEAN, {"task": "regression"}, "regression needs numbers"),
        (CLEAN, {"feature_columns": ["age", "relapse"]}, "has the label's column"),
        (CLEAN, {"partition_column": None}, "natural needs a partition_column"),
        (CLEAN, {"num_clients": 4}, "more than the 3 sites"),
        (CLEAN, {"model_name": "LeNet"}, "needs images"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_refusal_names_its_cause(read, content, keys, message):
    with pytest.raises(ConfigError, match=message):
        read(content, **keys)


def test_the_task_is_inferred_only_where_it_is_certain(read, tmp_path):
    assert read(CLEAN, label_column="marker")[0].task == "regression"
    x, days = np.zeros((100, 2)), np.arange(100.0) * 3
    np.savez(tmp_path / "d.npz", x_train=x, y_train=days, x_test=x, y_test=days)
    with pytest.raises(ConfigError, match="write `task: regression` or `task: classification`"):
        specs_of(tmp_path, dataset="d.npz")
    (spec,) = specs_of(tmp_path, dataset="d.npz", task="regression")
    assert (spec.loss_fn, spec.num_classes) == ("MSELoss", 1)


def test_an_npz_names_its_sites_and_what_is_not_read(tmp_path):
    x, y = np.zeros((8, 2)), np.arange(8) % 2
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y, client_train=[7, 9, 9, 3] * 2, ids=y)
    (mixed,) = specs_of(tmp_path, dataset="d.npz", dataset_partitions=2, num_clients=2)
    assert list(data_notices(mixed)) == [
        "d.npz: nothing reads its ids",
        "d.npz has 3 sites, which are mixed unless `data_distribution: natural`",
    ]
    assert specs_of(tmp_path, dataset="d.npz", data_distribution="natural")[0].num_clients == 3


def test_a_likely_slip_in_a_name_gets_a_notice(read):
    assert list(data_notices(read(CLEAN)[0])) == []
    assert list(data_notices(read(CLEAN.replace("north", "north.", 1))[0])) == [
        "t.csv: column 'site' has 'north.' once, which counts as another value than 'north'"
    ]
