"""How people write numbers, dates and limits in a table.

A column of text becomes categories. This module recognises the columns for which that would be a misreading.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—", ".")
SPACES = " \u00a0\u202f'’"  # between thousands
FEW_VALUES = 12  # up to this many whole numbers may be names of categories, as in `36 months` and `60 months`


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+)"
    return rf"[-+−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


NOTATIONS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_NUMBER = f"(?:{'|'.join(NOTATIONS.values())})"
_FRACTION = r".*[.,](?!\d{3}\b)\d*[1-9].*|0[.,]\d+.*"
_RANGE = rf"{_NUMBER} ?(?:-|–|to) ?<?{_NUMBER}\D*"
_LIMIT = (
    r"=?[<>≤≥⩽⩾≦≧].+|(?:less than|more than|greater than|below|above|under|over|up to|at least|at most) (?:\d|l).*"
    rf"|{_NUMBER} ?(?:\+|(?:or|and) \w+)\D*|[blu]?lo[dq]|blq|bql|bdl|n\.?d\.?|not detected|undetect\w+"
)
_SIGN, _CODE = "[%$€£¥₹]", "(?:usd|eur|gbp|chf)"
_AMOUNT = rf"[(]?[-+−]?(?:{_SIGN}|{_CODE})?\s?[-−]?\d[\d.,{SPACES}]*(?:{_SIGN}|{_CODE})?[)-]?"
_WITH_UNIT = rf"({_NUMBER}) ?((?:[^\W\d]|°)[^\d\s]{{0,11}}\d?)"

_MONTH = (
    r"(?:jan(?:uary?)?|feb(?:ruary?)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?|märz?|mai|ju[nl]i)\.?"
)
_DAY, _YEAR, _GAP = r"(?:[0-2]?\d|3[01])(?:st|nd|rd|th|er|\.)?", r"(?:1[89]|2[01])\d\d", "[-/., ]*"
_TIME = r"[0-2]?\d(?::[0-5]\d){1,2}(?:[.,]\d+)?(?: ?(?:[ap]\.?m\.?|h|uhr|z|utc|gmt|[a-z]{1,3}t|[-+]\d\d:?\d\d))?"
_DATES = (
    r"\d{4}[-/.] ?\d{1,2}[-/.] ?\d{1,2}\.?|\d{1,2}[-/.] ?\d{1,2}[-/.] ?(?:\d{4}|\d\d)",
    rf"(?:{_DAY}{_GAP}(?:of )?{_MONTH}|{_MONTH}{_GAP}{_DAY}\b){_GAP}'?(?:{_YEAR}|\d\d)",
    rf"{_YEAR}{_GAP}{_MONTH}{_GAP}{_DAY}",
    rf"{_DAY}[- ](?:de )?[^\W\d]{{3,}}\.?[- ](?:de )?{_YEAR}",  # a month in any language
    rf"{_YEAR}[年년] ?\d{{1,2}}[月월] ?\d{{1,2}}[日일]",
    rf"{_YEAR}[01]\d[0-3]\d(?=[t_ ]\d)",
    rf"{_MONTH} {_DAY} {_TIME} {_YEAR}",
)
_DATE = rf"(?:[^\W\d]+\.?,? )?(?:{'|'.join(_DATES)})(?:[ t_,].*)?"  # perhaps with a weekday and a time
_PARTS_OF_DATES = (
    rf"{_MONTH}{_GAP}'?(?:{_YEAR}|{_DAY}|\d\d)|(?:{_YEAR}|{_DAY}){_GAP}(?:of )?{_MONTH}",
    rf"{_YEAR}[-/m](?:0?[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/]{_YEAR}",
    rf"{_YEAR}{_GAP}(?:q[1-4]|w[0-5]\d(?:-\d)?)|q[1-4]{_GAP}{_YEAR}",
    r"(?:0[1-9]|[12]\d|3[01])(?:/(?:0[1-9]|[12]\d|3[01])|\.(?:0[1-9]|1[0-2])\.)",
)
_TIME_OF_DAY = (
    rf"(?:\d+ days?,? )?{_TIME}|[01]?\d(?:\.[0-5]\d)? ?[ap]\.?m\.?|[0-2]?\d ?h ?[0-5]\d|[0-2]?\d\.[0-5]\d uhr"
)


class Misreading(NamedTuple):
    """The texts that show a column to hold something else than categories, and what they are."""

    texts: list[str]
    what: str
    may_be_categories: bool = False


def misreading(counts: Mapping[str, int]) -> Misreading | None:
    """Say why a column is not one of categories, if it is not. `counts` has each folded text, and how often it is."""
    present = {text: count for text, count in counts.items() if text not in MISSING}
    return next(_misreadings(present), None)


def _misreadings(counts: Mapping[str, int]) -> Iterator[Misreading]:
    def are_most(texts: list[str]) -> bool:
        of_rows = 2 * sum(counts[text] for text in texts) >= sum(counts.values())
        return bool(texts) and (of_rows or (len(texts) > 2 and 2 * len(texts) > len(counts)))

    numbers, limits, ranges = (_matching(form, counts) for form in (_NUMBER, _LIMIT, _RANGE))
    words = [text for text in counts if not re.fullmatch(_NUMBER, text)]
    is_measured = len(numbers) > FEW_VALUES or bool(_matching(_FRACTION, numbers))
    with_unit = [found for text in words if (found := re.fullmatch(_WITH_UNIT, text))]
    amounts = [found[0] for found in with_unit]
    are_bands = bool(ranges) and len(numbers) <= len(ranges) + len(limits)  # such as 0, 1-5 and >5

    if are_most(dates := _matching(_DATE, words)):
        yield Misreading(dates, "a date")
    if are_most(dates := _matching("|".join(_PARTS_OF_DATES), words)) and not set(ranges) - set(dates):
        yield Misreading(dates, "a date", may_be_categories=True)
    # Titres, such as 1:20 and 1:40, are no times.
    if are_most(times := _matching(_TIME_OF_DAY, words)) and not all(time.startswith("1:") for time in times):
        yield Misreading(times, "a time", may_be_categories=True)
    if limits and not are_bands and (numbers or _matching(_FRACTION, amounts)):
        yield Misreading(limits, "a limit among numbers", may_be_categories=bool(numbers) and not is_measured)
    if are_most(signed := _matching(_AMOUNT, words)) and not all(text.count(".") > 1 for text in signed):
        yield Misreading(signed, "a number with a unit or a sign of its own")
    units = {found[2].removesuffix("s") for found in with_unit}
    if are_most(amounts) and len(units) <= 2 and len({found[1] for found in with_unit}) > FEW_VALUES:
        yield Misreading(amounts, "a number with a unit", may_be_categories=True)
    if words and not are_bands and are_most(numbers):
        is_one_of_many = len(numbers) > len(words) and is_measured
        if is_one_of_many or 2 * sum(counts[text] for text in numbers) >= sum(counts.values()):
            yield Misreading(words, "no number like the others", may_be_categories=not is_measured)


def _matching(pattern: str, texts: Collection[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, texts))
