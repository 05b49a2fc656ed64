"""Columns that are easily misread get a refusal or a notice, and their honest look-alikes get neither."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from helpers import specs_of
from openpyxl import Workbook

from fltest import ConfigError
from fltest.config.data import data_notices, source_of
from fltest.data.loading import load

ROWS = 120
RNG = np.random.default_rng(0)
MARKER = RNG.uniform(0, 9, ROWS).round(2)
RELAPSE = MARKER + 2 * RNG.normal(size=ROWS) > 4.5
CLEAN = pd.DataFrame(
    {"site": RNG.choice(["coast", "north", "south"], ROWS), "marker": MARKER, "y": np.where(RELAPSE, "yes", "no")}
)
KEYS = {"label_column": "y", "partition_column": "site", "data_distribution": "natural"}


def repeated(values):
    return [values[row % len(values)] for row in range(ROWS)]


class Reading:
    def __init__(self, folder, **keys):
        (self.spec,) = specs_of(folder, **keys)
        self.arrays, self.notices = load(source_of(self.spec)).arrays(), "\n".join(data_notices(self.spec))


@pytest.fixture
def read(tmp_path_factory):
    def read(keys=None, rows=ROWS, suffix="csv", **changed):
        folder = tmp_path_factory.mktemp("table")
        save = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[suffix]
        getattr(CLEAN.assign(**changed)[:rows], save)(folder / f"t.{suffix}", index=False)
        return Reading(folder, dataset=f"t.{suffix}", **KEYS | (keys or {}))

    return read


@pytest.mark.parametrize("limit", ["<0.1", "> 100", "≤5", "<LOD", "BLQ", "n.d.", "below 0.5", "90+", "negative"])
@pytest.mark.parametrize(("column", "rows"), [("x", 1), ("x", 115), ("y", 80)])
def test_a_limit_among_numbers_is_refused_whatever_its_share(read, limit, column, rows):
    with pytest.raises(ConfigError, match=f"line {ROWS - rows + 2}: column '{column}' has '.*', which is (a lim|no n)"):
        read(**{column: [*MARKER[rows:], *[limit] * rows]})


@pytest.mark.parametrize(
    ("values", "what"),
    [
        *(
            ([f"{date(2024, 1, 1) + timedelta(9 * day):{form}}" for day in range(15)], "a date")
            for form in (
                *("%d %B %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y", "%a, %d %b %Y 10:30", "%dth of %B %Y", "%Y-%b-%d"),
                *("%d. %m. %Y", "%d avril %Y", "%Y年%m月%d日", "%Y%m%dT1030", "%c", "%B %Y", "%Y-%m", "%m/%Y", "%b %d"),
                *("%Y-W%U", "%d/%m"),
            )
        ),
        (["never"] * 8 + ["7 April 2024", "9 May 2024", "1 June 2023"], "a date"),
        (["2024Q1", "2024Q2"], "a date"),
        (["09:30", "14:05:10"], "a time"),
        (["9:30 AM", "2 pm"], "a time"),
        ([f"{weight} kg" for weight in range(60, 80)], "a number with a unit"),
        (["<0.1 ng/mL", "<0.1 ng/mL", "0.4 ng/mL"], "a limit"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_dates_times_and_units_are_refused(read, values, what):
    with pytest.raises(ConfigError, match=f"column 'x' has .* which is {what}.*leave it out with `feature_columns`"):
        read(x=repeated(values))


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
@pytest.mark.parametrize("value", [date(2024, 4, 7), datetime(2024, 4, 7, 9, 30), time(9, 30)], ids=str)
def test_a_real_date_cell_is_refused(read, suffix, value):
    with pytest.raises(ConfigError, match=r"row \d: column 'x' has .* which is a (date|time)"):
        read(suffix=suffix, rows=10, x=[value] * ROWS)


@pytest.mark.parametrize(
    "values",
    [
        ["<18", "18-65", ">65"],
        ["0", "0", "0", "1-5", ">5"],
        ["<=50K", ">50K"],
        [">7", ">8", "Norm", "None"],
        ["< 1 year", "1 year", "2 years", "10+ years"],
        ["36 months", "60 months"],
        ["0.5 mg", "1 mg", "2 mg"],
        ["10-14", "15-19", "20-24"],
        ["April", "May", "Monday"],
        ["1:20", "1:40", "1:80"],
        ["1st", "2nd", "3rd"],
        ["1", "2a", "2b", "3a"],
        ["1.2.3", "1.2.4"],
        ["A+", "A-", "+", "-"],
        ["ND", "SD", "NY"],
    ],
    ids=" ".join,
)
def test_honest_categories_are_read_without_a_word(read, values):
    table = read(x=repeated(values))
    assert (table.spec.channels, table.notices) == (1 + len(set(values)), "")


@pytest.mark.parametrize("values", [["0", "1", "2", "3+"], ["08:00", "16:00"], ["April 2024", "May 2024"]], ids=str)
def test_doubtful_categories_are_read_as_the_refusal_advises(read, values):
    with pytest.raises(ConfigError, match="If its values are categories, name it in `feature_columns`"):
        read(x=repeated(values))
    table = read({"feature_columns": ["x"]}, x=repeated(values))
    assert (table.spec.channels, "'x' is read as categories" in table.notices) == (len(values), True)
    with pytest.raises(ConfigError, match="If its values are categories, write `task: classification`"):
        read(y=repeated(values))
    assert read({"task": "classification"}, y=repeated(values)).spec.num_classes == len(values)


def test_numbers_in_other_digits_do_not_become_categories(read):
    with pytest.raises(ConfigError, match="line 3: column 'x' has '１２．５', whose digits are not the plain 0 to 9"):
        read(x=repeated(["7", "１２．５"]))


def test_naming_a_column_does_not_make_categories_of_measurements(read):
    with pytest.raises(ConfigError, match="a limit among numbers"):
        read({"feature_columns": ["x"]}, x=repeated(["<0.1", "<0.1", "0.4"]))


@pytest.mark.parametrize(
    ("name", "values", "notice"),
    [
        ("x", [f"P{row // 3:04}" for row in range(ROWS)], "'x' has 40 different values in 120 rows, and may be an id"),
        ("x", np.arange(ROWS) // 2 + 1000, "may be an id"),
        ("PatientID", np.arange(ROWS) // 3 * 17, "may be an id"),
        ("x", 20240401 + np.arange(ROWS) % 7, "looks like a date"),
        ("visit_date", 45300 + np.arange(ROWS) % 7, "looks like a date"),
        ("x", np.where(RELAPSE, "relapsed", "well"), "'x' alone determines the label 'y'"),
        ("x", np.where(RELAPSE, repeated(["early", "late"]), "well"), "alone determines"),
        ("x", RELAPSE * 1, "alone determines"),
        ("x", RELAPSE * (1 + MARKER), "alone determines"),
        ("x", repeated(["01", "1", "2"]), "'01' and '1', which are read as one number"),
        ("x", repeated(["250.1", "250.10"]), "'250.1' and '250.10', which are read as one number"),
        ("x", repeated(["AA", "Aa", "aa", "b"]), "'AA' and 'Aa', which count as one value"),
        ("site", repeated(["Maße", "Masse", "Ulm"]), "'Maße' and 'Masse', which count as one value"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_doubtful_reading_gets_a_notice(read, name, values, notice):
    assert notice in read(**{name: values}).notices


def test_ordinary_columns_get_no_notice(read):
    age, strong = np.random.default_rng(1).integers(30, 85, ROWS), RELAPSE ^ (np.arange(ROWS) < 6)
    assert read(age=age, strong=strong, count=repeated(["1", "1.0", "+2", "2"]), paid=age * 3).notices == ""
    assert read(y=["yes"] + ["no"] * (ROWS - 1), kind=repeated("abc")).notices == ""


def test_a_target_in_another_unit_gets_a_notice_and_a_good_predictor_does_not(read):
    assert "'marker' alone determines" in read(y=np.log1p(MARKER)).notices
    assert read(y=MARKER + np.random.default_rng(1).normal(0, 0.2, ROWS)).notices == ""


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_sites_that_are_equal_as_numbers_stay_apart(read, suffix):
    table = read(suffix=suffix, site=CLEAN.site.map({"coast": "001", "north": "01", "south": "1"}))
    np.testing.assert_equal(table.arrays, read().arrays)
    assert "which count as different values" in table.notices


def test_a_site_that_is_also_a_feature_keeps_its_name(read):
    assert read({"feature_columns": ["site"]}, site=repeated(["01", "1", "2"])).spec.num_clients == 3


@pytest.mark.parametrize("codes", [["01", "1"], ["1.1", "1.10", "2.5"], [2**53, 2**53 + 1]], ids=str)
def test_classes_that_are_equal_as_numbers_stay_apart(read, codes):
    with pytest.raises(ConfigError, match=r"which are one number.*`task: classification`"):
        read(y=repeated(codes))
    assert read({"task": "classification"}, y=repeated(codes)).spec.num_classes == len(codes)


def test_a_dash_is_a_label_only_among_signs(read):
    np.testing.assert_equal(read(y=np.where(RELAPSE, "-", "+")).arrays, read().arrays)
    assert read(y=repeated(["-", "–", "+", "++"])).spec.num_classes == 3
    with pytest.raises(ConfigError, match="line 4: column 'y' has '-', which stands for a missing label"):
        read(y=repeated(["yes", "no", "-"]))


@pytest.mark.parametrize("codes", [[250.1, 401.9, 428.0], [1.1, 1.2, 2.1], np.arange(30) * 17.3], ids=len)
def test_decimal_codes_need_a_task(read, codes):
    with pytest.raises(ConfigError, match="may be amounts or classes"):
        read(y=repeated(codes))
    assert read({"task": "classification"}, y=repeated(codes)).spec.num_classes == len(codes)
    assert read({"task": "regression"}, y=repeated(codes)).spec.num_classes == 1


@pytest.mark.parametrize(
    ("rows", "amounts"),
    [(12, MARKER * 100.5), (ROWS, (MARKER / 3).round(1)), (ROWS, np.where(MARKER > 7, MARKER * 100.5, 0))],
    ids=["few rows", "rounded", "mostly zero"],
)
def test_real_amounts_are_a_regression(read, rows, amounts):
    assert read(rows=rows, y=amounts).spec.task == "regression"


@pytest.fixture
def arrays(tmp_path_factory):
    def arrays(labels, **keys):
        folder, x = tmp_path_factory.mktemp("arrays"), np.zeros((len(labels), 2))
        np.savez(folder / "d.npz", x_train=x, y_train=labels, x_test=x[:2], y_test=labels[1:3])
        return Reading(folder, dataset="d.npz", **keys)

    return arrays


def test_sparse_and_decimal_codes_in_arrays_are_numbered_from_zero(arrays):
    sparse = arrays(repeated([990, 101, 205]))
    assert sparse.notices == "d.npz: the labels 101, 205, 990 become the classes 0, 1, 2"
    with pytest.raises(ConfigError, match="may be amounts or classes"):
        arrays(repeated([428.0, 250.1, 401.9]))
    for found in (sparse, arrays(repeated([428.0, 250.1, 401.9]), task="classification")):
        assert (found.spec.num_classes, found.arrays["y_test"].tolist()) == (3, [0, 1])
        assert found.arrays["y_train"].tolist() == repeated([2, 0, 1])


def test_other_labels_in_arrays_keep_their_meaning(arrays):
    from_one = arrays(repeated([1, 2, 3]))
    assert (from_one.spec.num_classes, from_one.notices) == (4, "d.npz: classes count from 0, and no row has class 0")
    assert arrays(MARKER[:8]).spec.task == "regression"
    with pytest.raises(ConfigError, match="may be amounts or classes"):
        arrays([120, 340, 95, 410, 220])
    with pytest.raises(ConfigError, match="must hold one class"):
        arrays(MARKER, task="classification")


@pytest.fixture
def workbook(tmp_path_factory):
    def workbook(keys=None, **sheets):
        folder, book = tmp_path_factory.mktemp("workbook"), Workbook()  # its first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(folder / "t.xlsx")
        return Reading(folder, dataset="t.xlsx", **KEYS | (keys or {}))

    return workbook


CELLS = [list(CLEAN), *CLEAN.to_numpy().tolist()]


@pytest.mark.parametrize(
    "rows",
    [
        CELLS,
        [[], ["Export of May"], [], *CELLS[:9], [], *CELLS[9:]],
        [[None, None, *row] for row in CELLS],
        [[f" {cell}".replace(".", ",") for cell in row] for row in CELLS],
    ],
    ids=["plain", "title and empty rows", "margin", "text with decimal commas"],
)
def test_a_workbook_gives_the_arrays_of_the_csv_file(read, workbook, rows):
    table = workbook(patients=rows)
    np.testing.assert_equal(table.arrays, read().arrays)
    assert table.notices == ""


@pytest.mark.parametrize(("cell", "message"), [(None, "is empty"), ("#DIV/0!", "is empty"), ("1,5", "has '1,5'")])
def test_a_workbooks_bad_cell_is_named_by_its_row(workbook, cell, message):
    with pytest.raises(ConfigError, match=f"t.xlsx, row 5: column 'marker' {message}"):
        workbook(patients=[[], ["Title"], CELLS[0], ["north", 1.234, "no"], ["north", cell, "yes"]])


def test_a_sheet_is_never_chosen_in_silence(workbook):
    assert "only the sheet 'may' of t.xlsx is read, and not notes" in workbook(notes=[["Hello"]], may=CELLS).notices
    sheets = {"may": CELLS, "june": CELLS[:51]}
    with pytest.raises(ConfigError, match="on the sheets may, june; name one in `dataset_subset`"):
        workbook(**sheets)
    assert len(workbook({"dataset_subset": "june"}, **sheets).arrays["x_train"]) == 40
    with pytest.raises(ConfigError, match="no sheet 'juni'; did you mean 'june'"):
        workbook({"dataset_subset": "juni"}, **sheets)
    with pytest.raises(ConfigError, match="no column 'y'; it is empty"):
        workbook()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": "t.xlsx"}, "t.xlsx is damaged"),
        ({"dataset": "t.xls"}, "save it as .xlsx"),
        ({"dataset": "t.csv", "test_dataset": "t.ods"}, "t.ods is in a format"),
        ({"dataset": "t.csv", "dataset_subset": "may"}, "has no subsets or sheets"),
        ({"dataset": "t.sav"}, "unknown dataset 't.sav'"),
        ({"runs": [{"dataset": "t.sav"}]}, "unknown dataset 't.sav'"),
        ({"datset": "t.csv"}, "did you mean 'dataset'"),
    ],
    ids=str,
)
def test_a_dataset_that_cannot_be_read_gets_one_message(tmp_path, keys, message):
    for suffix in ("xlsx", "xls", "ods", "csv"):
        CLEAN.to_csv(tmp_path / f"t.{suffix}", index=False)
    with pytest.raises(ConfigError, match=message) as refusal:
        specs_of(tmp_path, **KEYS | keys)
    assert len(refusal.value.problems) == 1
