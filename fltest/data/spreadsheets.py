"""Reads a CSV file, a workbook or a Parquet file into columns, indexed by the line or row that a user sees."""

import csv
import itertools
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from fltest._base.errors import FLTestError
from fltest._base.model import suggest

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 50


def folded(text: str) -> str:
    """What two spellings of one name or category share."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_table(file: Path, label: str, sheet: str | None = None, *, is_for_tests: bool = False) -> pd.DataFrame:
    """Read the table whose header has `label`. The cells of a CSV file or a workbook are text.

    `attrs` has the file's name, what is known of its numbers' notation, and perhaps notices.
    """
    try:
        match file.suffix.lower():
            case ".parquet":
                table = _read_parquet(file)
            case ".xlsx":
                table = _read_workbook(file, label, sheet, is_for_tests=is_for_tests)
            case _:
                table = _read_csv(file, label)
    except UnicodeDecodeError:
        raise FLTestError(f"{file.name} is not in UTF-8; save it as 'CSV UTF-8'") from None
    except ImportError:
        raise FLTestError(f"{file.name} needs pyarrow: python -m pip install pyarrow") from None
    except (ValueError, csv.Error) as error:
        raise FLTestError(
            f"{file.name} cannot be read as a table: {str(error).strip().rpartition('error: ')[2]}"
        ) from None
    names = [folded(name) for name in table.columns]
    if twice := [name for name in table.columns if names.count(folded(name)) > 1]:
        raise FLTestError(f"{file.name} has two columns named '{twice[0]}'; rename one")
    if table.empty:
        raise FLTestError(f"{file.name} has no row below its header")
    table.attrs["file"] = file.name
    return table


def column_named(table: pd.DataFrame, name: str) -> str:
    """The table's own spelling of it."""
    if found := [own for own in table.columns if folded(own) == folded(name)]:
        return found[0]
    raise FLTestError(f"{table.attrs['file']} has no column '{name}'; {suggest(name, table.columns)}")


def _read_parquet(file: Path) -> pd.DataFrame:
    table = pd.read_parquet(file).rename(columns=str)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _is_header(cells: list[str], label: str) -> bool:
    return folded(label) in map(folded, cells) and sum(bool(cell.strip()) for cell in cells) > 1


def _widest(rows: Iterable[list[str]]) -> list[str]:
    return max(([cell.strip() for cell in cells if cell.strip()] for cells in rows), key=len, default=[])


def _find_header(file: Path, label: str) -> tuple[int, str]:
    """The first line with the label's column among others, and the delimiter that shows it."""
    with file.open(encoding="utf-8-sig") as text:
        lines = list(itertools.islice(text, MOST_TITLE_LINES))
    rows = [
        (place, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=mark != "\t"), []))
        for place, line in enumerate(lines)
        for mark in DELIMITERS
    ]
    for place, mark, cells in rows:
        if _is_header(cells, label):
            return place, mark
    widest = _widest(cells for _, _, cells in rows)
    if len(widest) < 2:
        raise FLTestError(f"{file.name} has no columns that a comma, a semicolon, a tab or | separates")
    raise FLTestError(f"{file.name} has no column '{label}'; {suggest(label, widest)}")


def _read_csv(file: Path, label: str) -> pd.DataFrame:
    skipped, mark = _find_header(file, label)
    cells = pd.read_csv(
        file,
        sep=mark,
        encoding="utf-8-sig",
        skiprows=skipped,
        header=None,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=mark != "\t",
    )
    table = _below_header(cells.set_axis(pd.RangeIndex(skipped + 1, skipped + 1 + len(cells), name="line")), file)
    table.attrs["delimiter"] = mark
    return table


def _read_workbook(file: Path, label: str, sheet: str | None, *, is_for_tests: bool) -> pd.DataFrame:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that hold no values
            sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        raise FLTestError(
            f"{file.name} is damaged, has a password or is no Excel workbook ({error}); save it again as .xlsx"
        ) from None
    if sheet and sheet not in sheets:
        raise FLTestError(f"{file.name} has no sheet '{sheet}'; {suggest(sheet, sheets)}")
    texts = {
        name: cells.fillna("").astype(str).set_axis(pd.RangeIndex(1, len(cells) + 1, name="row"))
        for name, cells in sheets.items()
        if sheet in (None, name) and not cells.empty
    }
    tops = {name: cells.head(MOST_TITLE_LINES).to_numpy().tolist() for name, cells in texts.items()}
    headers = {name: [place for place, row in enumerate(top) if _is_header(row, label)] for name, top in tops.items()}
    if not (found := [name for name in headers if headers[name]]):
        widest = _widest(itertools.chain(*tops.values()))
        raise FLTestError(f"{file.name} has no column '{label}'; {suggest(label, widest) if widest else 'it is empty'}")
    if len(found) > 1:
        advice = "save one as a file of its own" if is_for_tests else "name one in `dataset_subset`"
        raise FLTestError(f"{file.name} has a column '{label}' on the sheets {', '.join(found)}; {advice}")
    (name,) = found
    table = _below_header(texts[name].iloc[headers[name][0] :], file)
    # Cells that are numbers have become text with a point. Without such, the notation is as open as in a TSV file.
    has_fractions = any(isinstance(cell, float) and cell % 1 > 0 for cell in sheets[name].to_numpy().flat)
    table.attrs |= {"delimiter": None, "has_number_cells": has_fractions}
    if others := [other for other in texts if other != name]:
        table.attrs["notes"] = [f"only the sheet '{name}' of {file.name} is read, and not {', '.join(others)}"]
    return table


def _below_header(cells: pd.DataFrame, file: Path) -> pd.DataFrame:
    """Make the first row of these texts the header, and drop empty rows and repeated headers."""
    cells = cells.apply(lambda column: column.str.strip())
    header, rows = cells.iloc[0], cells.iloc[1:]
    rows = rows[(rows != "").any(axis=1) & (rows != header).any(axis=1)]
    # A first column without a name numbers the rows.
    for place in header.index[1:][header.iloc[1:] == ""]:
        if (filled := rows[place] != "").any():
            where = f"{file.name}, {cells.index.name} {filled.idxmax()}"
            raise FLTestError(f"{where}: column {place + 1} has a value and no name")
    return rows.loc[:, header != ""].set_axis(list(header[header != ""]), axis=1)
