"""What each column of a table holds: numbers in the file's own notation, or text. Nothing is guessed in silence."""

import difflib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd

from fltest._base.errors import FLTestError
from fltest.data.spreadsheets import folded

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—", ".")
_SPACES = " \u00a0\u202f'’"  # between thousands


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+)"
    return rf"[-+−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_NOTATIONS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_SIGN, _CODE = "[%$€£¥₹]", "(?:USD|EUR|GBP|CHF)"
_AMOUNT = rf"[(]?[-+−]?(?:{_SIGN}|{_CODE})?\s?[-−]?\d[\d.,{_SPACES}]*(?:{_SIGN}|{_CODE})?[)-]?"
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[ T].*)?"


def refuse(table: pd.DataFrame, name: str, where: pd.Series, why: str) -> NoReturn:
    """Name the first cell of a column that is so."""
    place = where.idxmax()
    value = table[name][place]
    shown = "is empty" if pd.isna(value) or value == "" else f"has '{str(value)[:40]}'"
    raise FLTestError(f"{table.attrs['file']}, {table.index.name} {place}: column '{name}' {shown}, {why}")


def typed(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
    """Those columns as floats, or as text in which spellings of one word are made equal."""
    texts = {
        name: table[name].astype(str).where(table[name].notna(), "") for name in names if not _is_numeric(table[name])
    }
    fits = {name: {mark: text.str.fullmatch(form) for mark, form in _NOTATIONS.items()} for name, text in texts.items()}
    numeric = [name for name in texts if _is_mostly(fits[name]["."] | fits[name][","], texts[name])]
    mark = _decimal_mark(table, {name: fits[name] for name in numeric})
    columns = {}
    for name in names:
        if name in numeric:
            columns[name] = _numbers(table, name, texts[name], fits[name][mark], mark)
        else:
            columns[name] = _words(table, name, texts[name]) if name in texts else table[name].astype(float)
        if columns[name].dtype == float and (is_bad := ~np.isfinite(columns[name])).any():
            refuse(table, name, is_bad, "where a finite number belongs; fill it in or remove the row")
    return columns


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def _is_mostly(matches: pd.Series, text: pd.Series) -> bool:
    return matches.any() and 2 * matches.sum() >= (~text.str.lower().isin(MISSING)).sum()


def _decimal_mark(table: pd.DataFrame, fits: dict[str, dict[str, pd.Series]]) -> str:
    """That of most numbers that can be read in one way only."""
    votes = {mark: sum(int((one[mark] & ~one[other]).sum()) for one in fits.values()) for mark, other in (".,", ",.")}
    if any(votes.values()) or table.attrs.get("delimiter", ",") == ",":
        return max(votes, key=votes.__getitem__)
    for name in fits:
        if (is_open := table[name].str.contains("[.,]")).any():
            refuse(table, name, is_open, "whose mark may be for decimals or thousands; save it with another format")
    return "."


def _numbers(table: pd.DataFrame, name: str, text: pd.Series, fits: pd.Series, mark: str) -> pd.Series:
    if (is_missing := text.str.lower().isin(MISSING)).any():
        refuse(table, name, is_missing, "and a missing value cannot be trained on; fill it in or remove the row")
    if not fits.all():
        refuse(table, name, ~fits, f"which is no number like the others, with '{mark}' for decimals")
    digits = text.str.replace(f"[{'.' if mark == ',' else ','}{_SPACES}]", "", regex=True)
    return digits.str.replace(",", ".").str.replace("−", "-").astype(float)


def _words(table: pd.DataFrame, name: str, text: pd.Series) -> pd.Series:
    if (text == "").any():
        refuse(table, name, text == "", "and a missing value cannot be trained on; fill it in or remove the row")
    for form, what in ((_DATE, "a date"), (_AMOUNT, "a number with a unit or a sign of its own")):
        if _is_mostly(matches := text.str.fullmatch(form), text):
            refuse(table, name, matches, f"which is {what}; write plain numbers, or leave it out with feature_columns")
    codes, spellings = pd.factorize(text)
    return pd.Series(np.array(list(map(folded, spellings)), object)[codes], text.index)


def likely_slips(column: pd.Series) -> Iterator[str]:
    """Texts that stand once, and resemble one that stands often. They may be meant, as A+ and A- are."""
    counts = column.value_counts()
    common = counts.index[counts >= 5][:100].tolist()
    for text in counts.index[counts == 1][:20]:
        like = [other for other in common if len(other) > 2 and other in text] + difflib.get_close_matches(text, common)
        if like and not text.isdecimal():
            yield f"column '{column.name}' has '{text[:40]}' once, which counts as another value than '{like[0]}'"
