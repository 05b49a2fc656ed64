"""What a table's owner should be told about its columns: readings that may be right, but often are not."""

import difflib
import re
import unicodedata
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fltest._base.seeds import derive_rng
from fltest.data.columns import as_text, misreading_of

_LEAVE_OUT = "leave it out with `feature_columns`"
_ID_NAME = r"(?i:(^|[\W_])(id|uu?id|mrn|subject|patient|participant))$|[a-z](Id|ID)$|(?i:^id[\W_])"
_DATE_NAME = r"(?i:(^|[\W_])(date|day|dob)($|[\W_]))|[a-z]Date"
_FEWEST_ROWS = 30  # in fewer, a column may follow the label by chance
_MOST_ROWS = 10_000  # a sample of this size tells whether it does


def _twins(spellings: pd.Series, meanings: pd.Series) -> str | None:
    """Quote two different spellings that have one meaning, if there are any."""
    firsts = ~spellings.duplicated().to_numpy()
    spellings, meanings = spellings[firsts], meanings[firsts]
    shared = meanings[meanings.duplicated() & meanings.notna()]
    if shared.empty:
        return None
    return " and ".join(f"'{text[:40]}'" for text in spellings[meanings == shared.iloc[0]][:2])


def merged_numbers(written: pd.Series, numbers: pd.Series) -> str | None:
    """Quote two texts that are one number and may be two codes, such as `01` and `1`, or `1.1` and `1.10`."""
    pairs = pd.DataFrame({"text": written, "number": numbers}).drop_duplicates("text")
    pairs = pairs[pairs["number"].duplicated(keep=False)]
    texts = pairs["text"] if (numbers % 1).any() else pairs["text"].str.replace(r"[.,]0{0,2}$", "", regex=True)
    digits = texts.str.replace(r"^([-+−]?)[.,]", r"\g<1>0", regex=True).str.replace(r"\D", "", regex=True)
    pairs = pairs[~pairs.assign(text=digits).duplicated()]
    return _twins(pairs["text"], pairs["number"])


def on_spellings(written: pd.Series, read: pd.Series) -> Iterator[str]:
    """Yield a notice wherever two spellings were taken for one value, or one value may have two spellings."""
    column = f"column '{read.name}'"
    if read.dtype == float:
        if not pd.api.types.is_numeric_dtype(written) and (pair := merged_numbers(written.astype(str), read)):
            yield f"{column} has {pair}, which are read as one number; if they are codes, put a letter before each"
        return
    written = as_text(written)
    firsts = ~written.duplicated()
    words = read[firsts]
    spellings = written[firsts].map(lambda text: " ".join(unicodedata.normalize("NFC", text).split()))
    if pair := _twins(spellings, words):
        yield f"{column} has {pair}, which count as one value; if they differ, rename one"
    if pair := _twins(words, pd.to_numeric(words, errors="coerce")):
        yield f"{column} has {pair}, which count as different values; if they are one, spell them alike"
    counts = read.value_counts()
    common = counts.index[counts >= 5][:100].tolist()
    for text in counts.index[counts == 1][:20]:
        like = [other for other in common if len(other) > 2 and other in text] + difflib.get_close_matches(text, common)
        if like and not text.isdecimal():
            yield f"{column} has '{text[:40]}' once, which counts as another value than '{like[0]}'"


def on_categories(column: pd.Series) -> Iterator[str]:
    """Yield a notice if the column became categories only because the config vouches for it."""
    if column.dtype != float and (found := misreading_of(column)):
        yield f"column '{column.name}' is read as categories, though '{found.texts[0][:40]}' is {found.what}"


def on_feature(column: pd.Series, labels: pd.Series, *, is_regression: bool) -> Iterator[str]:
    """Yield a notice if a model should probably not learn from the column."""
    name, count = f"column '{column.name}'", column.nunique()
    if _holds_ids(column, count):
        yield (
            f"{name} has {count:,} different values in {len(column):,} rows, and may be an id. If so, {_LEAVE_OUT}; "
            "rows with one id may also be on both sides of a drawn test split"
        )
    elif column.dtype == float and count > 1 and _holds_dates(column):
        yield f"{name} has {column.iloc[0]:.0f}, which looks like a date and is read as a number; if so, {_LEAVE_OUT}"
    elif len(column) >= _FEWEST_ROWS and count > 1:
        rows = derive_rng(0, "rows to compare").choice(len(column), min(len(column), _MOST_ROWS), replace=False)
        if _determines(column.iloc[rows], labels.iloc[rows], is_regression=is_regression):
            yield f"{name} alone determines the label '{labels.name}'; if it is not known beforehand, {_LEAVE_OUT}"


def _holds_ids(column: pd.Series, count: int) -> bool:
    """Ids are many, and either named so or on a few rows each."""
    is_number, is_sparse = column.dtype == float, len(column) < 10 * count
    if count <= 5 or (is_number and (column % 1).any()):
        return False
    if re.search(_ID_NAME, str(column.name)) and (is_sparse or count > 20):
        return True
    if is_number:  # consecutive numbers, each on equally many rows
        return is_sparse and count > 50 and np.ptp(column) == count - 1 and column.value_counts().nunique() == 1
    return is_sparse and (count > 20 or column.drop_duplicates().str.fullmatch(r"\D+\d{3,}").all())


def _holds_dates(column: pd.Series) -> bool:
    """Such dates are written as 20240407, or as a spreadsheet's count of days under a name that says so."""
    if re.search(_DATE_NAME, str(column.name)) and column.between(10_000, 60_000).all():
        return True
    if not column.between(19_000_101, 21_001_231).all() or (column % 1).any():
        return False
    return pd.to_datetime(column.unique().astype(int).astype(str), format="%Y%m%d", errors="coerce").notna().all()


def _determines(column: pd.Series, labels: pd.Series, *, is_regression: bool) -> bool:
    """Whether the label follows from the column's categories, or from the order of its numbers."""
    values, classes = pd.factorize(column, sort=True)[0], pd.factorize(labels, sort=True)[0]
    guessed_wrong = len(classes) - np.bincount(classes).max()  # by always guessing the commonest label
    if guessed_wrong < 5:
        return False
    pairs = pd.DataFrame({"value": values, "label": classes}).value_counts()
    still_wrong = len(classes) - pairs.groupby("value").max().sum()
    if 5 * (values.max() + 1) <= len(values) and still_wrong <= 0.02 * guessed_wrong:
        return True
    if column.dtype != float:
        return False
    if is_regression:
        return abs(np.corrcoef(column.rank(), labels.rank())[0, 1]) > 0.9999
    changes = int(np.count_nonzero(np.diff(classes[np.argsort(values)])))
    return still_wrong == 0 and changes == int(classes.max()) and 5 * changes <= len(values)
