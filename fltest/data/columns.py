"""What each column of a table holds: numbers in the file's own notation, or text. Nothing is guessed in silence."""

from collections.abc import Collection, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest.data.spellings import MISSING, NOTATIONS, SPACES, Misreading, misreading
from fltest.data.spreadsheets import folded

_MOST_JUDGED = 5000  # of a column's different texts; more cannot be categories anyway
_NO_MISSING = "and a missing value cannot be trained on; fill it in or remove the row"


def refuse(table: pd.DataFrame, name: str, where: pd.Series, why: str) -> NoReturn:
    """Raise an error that names the first cell of the column at which `where` is true."""
    place = where.idxmax()
    value = table[name][place]
    shown = "is empty" if pd.isna(value) or value == "" else f"has '{str(value)[:40]}'"
    raise FLTestError(f"{table.attrs['file']}, {table.index.name} {place}: column '{name}' {shown}, {why}")


def as_text(column: pd.Series) -> pd.Series:
    """Return each cell as text, and an empty cell as the empty text."""
    return column.astype(str).where(column.notna(), "")


def as_folded(text: pd.Series) -> pd.Series:
    """Return the texts with the spellings of one word made equal."""
    codes, spellings = pd.factorize(text)
    return pd.Series(np.array(list(map(folded, spellings)), object)[codes], text.index, name=text.name)


def typed(table: pd.DataFrame, names: Sequence[str], label: str, meant: Collection[str]) -> dict[str, pd.Series]:
    """Return those columns as floats, or as folded text.

    The columns in `meant` are those that the config vouches for, so they become categories where that is in doubt.
    """
    for name in names:
        if table[name].dtype.kind in "mM":
            _refuse_as(table, name, table[name].notna(), Misreading([], "a date or a time"), label)
    texts = {name: as_text(table[name]) for name in names if not _is_numeric(table[name])}
    fits = {name: {mark: text.str.fullmatch(form) for mark, form in NOTATIONS.items()} for name, text in texts.items()}
    numeric = [name for name in texts if _has_only_numbers(fits[name]["."] | fits[name][","], texts[name])]
    mark = _decimal_mark(table, {name: fits[name] for name in numeric})
    columns = {}
    for name in names:
        if name in numeric:
            columns[name] = _numbers(table, name, texts[name], fits[name][mark], mark)
        elif name in texts:
            columns[name] = _words(table, name, as_folded(texts[name]), label, is_meant=name in meant)
        else:
            columns[name] = table[name].astype(float)
        if columns[name].dtype == float and (is_bad := ~np.isfinite(columns[name])).any():
            refuse(table, name, is_bad, "where a finite number belongs; fill it in or remove the row")
    return columns


def misreading_of(words: pd.Series) -> Misreading | None:
    """Say why a column of folded texts does not look like categories, if it does not."""
    return misreading(words.value_counts().head(_MOST_JUDGED).to_dict())


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def _has_only_numbers(is_number: pd.Series, text: pd.Series) -> bool:
    return is_number.any() and text[~is_number].str.lower().isin(MISSING).all()


def _decimal_mark(table: pd.DataFrame, fits: dict[str, dict[str, pd.Series]]) -> str:
    """Return the mark of most of the numbers that can be read in one way only."""
    if table.attrs.get("has_number_cells"):
        return "."
    votes = {mark: sum(int((one[mark] & ~one[other]).sum()) for one in fits.values()) for mark, other in (".,", ",.")}
    if any(votes.values()) or table.attrs.get("delimiter", ",") == ",":
        return max(votes, key=votes.__getitem__)
    for name in fits:
        if (is_open := table[name].str.contains("[.,]\\d")).any():
            refuse(table, name, is_open, "whose mark may be for decimals or thousands; save it with another format")
    return "."


def _numbers(table: pd.DataFrame, name: str, text: pd.Series, fits: pd.Series, mark: str) -> pd.Series:
    if (is_missing := text.str.lower().isin(MISSING)).any():
        refuse(table, name, is_missing, _NO_MISSING)
    if not fits.all():
        refuse(table, name, ~fits, f"which is no number like the others, with '{mark}' for decimals")
    digits = text.str.replace(f"[{'.' if mark == ',' else ','}{SPACES}]", "", regex=True)
    return digits.str.replace(",", ".").str.replace("−", "-").astype(float)


def _words(table: pd.DataFrame, name: str, words: pd.Series, label: str, *, is_meant: bool) -> pd.Series:
    if (words == "").any():
        refuse(table, name, words == "", _NO_MISSING)
    if odd := [text for text in table[name].astype(str).unique()[:_MOST_JUDGED] if _has_other_digits(text)]:
        refuse(table, name, table[name].isin(odd), "whose digits are not the plain 0 to 9; write it with those")
    if (found := misreading_of(words)) and not (found.may_be_categories and is_meant):
        _refuse_as(table, name, words.isin(found.texts), found, label)
    return words


def _has_other_digits(text: str) -> bool:
    """Whether it is a number in full-width digits, or in those of another script."""
    digits = "".join(filter(str.isalnum, text))
    return digits.isdecimal() and not digits.isascii()


def _refuse_as(table: pd.DataFrame, name: str, where: pd.Series, found: Misreading, label: str) -> NoReturn:
    if name == label:
        advice, if_meant = "write plain numbers, or words for classes", "write `task: classification`"
    else:
        advice = "write plain numbers, or leave it out with `feature_columns`"
        if_meant = "name it in `feature_columns`"
    otherwise = f". If its values are categories, {if_meant}" if found.may_be_categories else ""
    refuse(table, name, where, f"which is {found.what}; {advice}{otherwise}")
