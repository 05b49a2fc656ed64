"""A CSV file as a spreadsheet saves it, or a Parquet file: its columns, indexed by the line that a user sees."""

import csv
import itertools
import unicodedata
from pathlib import Path

import pandas as pd

from fltest._base.errors import FLTestError
from fltest._base.model import suggest

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 50


def folded(text: str) -> str:
    """What two spellings of one name or category share."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_table(file: Path, label: str) -> pd.DataFrame:
    """A CSV's cells are text. `attrs` has the file's name and its delimiter."""
    try:
        table = _read_parquet(file) if file.suffix.lower() == ".parquet" else _read_csv(file, label)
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
        if folded(label) in map(folded, cells) and sum(bool(cell.strip()) for cell in cells) > 1:
            return place, mark
    widest = max(([cell.strip() for cell in cells if cell.strip()] for _, _, cells in rows), key=len, default=[])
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
    ).apply(lambda column: column.str.strip())
    cells.index = pd.RangeIndex(skipped + 1, skipped + 1 + len(cells), name="line")
    header, rows = cells.iloc[0], cells.iloc[1:]
    rows = rows[(rows != "").any(axis=1) & (rows != header).any(axis=1)]
    # A first column without a name numbers the rows.
    for place in header.index[1:][header.iloc[1:] == ""]:
        if (filled := rows[place] != "").any():
            raise FLTestError(f"{file.name}, line {filled.idxmax()}: column {place + 1} has a value and no name")
    table = rows.loc[:, header != ""].set_axis(list(header[header != ""]), axis=1)
    table.attrs["delimiter"] = mark
    return table
