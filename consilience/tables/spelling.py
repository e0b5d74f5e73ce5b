"""Normalise the different spellings of a word, a column name or a missing value."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #spill! #calc!"
# Among numbers these are missing values. Among words they may be a negative test result, a grade or a class.
MINUS_SIGNS = frozenset(["-", "--"])
WORDS_FOR_NONE = frozenset(["none", "nil"])
WORDS_FOR_UNKNOWN = frozenset(["na", "null", "missing"])
MISSING_WORDS = (
    frozenset(["", "n/a", "n.a.", "nan", "<na>", "?", ".", "\\n", *_SPREADSHEET_ERRORS.split()])
    | MINUS_SIGNS
    | WORDS_FOR_NONE
    | WORDS_FOR_UNKNOWN
)
#: Stands for a cell that holds several records, a map or a list of lists.
NESTED = "(nested)"
NO_AND_YES = (
    ("no", "yes"),
    ("negative", "positive"),
    ("false", "true"),
    ("absent", "present"),
    ("neg", "pos"),
    ("n", "y"),
    ("f", "t"),
    ("-", "+"),
    ("0", "1"),
)


def tidy(text: str) -> str:
    """Remove invisible characters and extra spaces, and normalise accents."""
    return " ".join(re.sub("[\ufeff\u200b\x00]", "", unicodedata.normalize("NFC", text)).split())


def cased_key_of(value: Any) -> str:
    """Return a key that is equal for all spellings of a word or whole number that have the same letter case."""
    key = re.sub("[\u2212\u2013\u2014]", "-", unicodedata.normalize("NFKC", tidy(str(value))))
    return re.sub(r"^(-?\d+)[.,]0+$|^([^.]*[^\W\d])\.$", r"\1\2", key)


def key_of(value: Any) -> str:
    """Return a key that is equal for all spellings of a word or whole number."""
    return cased_key_of(value).casefold()


def name_key(name: Any) -> str:
    """Return the key of a column name, in which spaces, underscores and dots are equivalent."""
    return re.sub("[ _.]+", " ", key_of(name))


def as_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":
        column = column.convert_dtypes()
    text = column.astype("string[pyarrow]").fillna("").str.strip()
    if column.dtype.type in (Decimal, np.object_):
        scientific = text.str.fullmatch(r"-?[\d.]+E[+-]\d+").to_numpy(bool)
        if scientific.any():
            text[scientific] = [str(written_out(cell)) for cell in column[scientific]]
    return text


def written_out(cell: Any) -> Any:
    """Format a Decimal with all its digits and no exponent. Return any other cell unchanged."""
    return f"{cell:f}" if isinstance(cell, Decimal) else cell


def has_long_integers(keys: Iterable[Any]) -> bool:
    """Return whether any key is a whole number with so many digits that a float may round it."""
    return any(re.fullmatch(r"-?\d{16,}", str(key)) for key in keys)


def no_and_yes(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the pair of words for no and yes that includes all the `keys`, if there is one."""
    return next((pair for pair in NO_AND_YES if keys and set(keys) <= set(pair)), None)


def meaningful_markers(words: Collection[str]) -> frozenset[str]:
    """Return the usual markers of a missing value that are real values in a column with these other `words`.

    >>> sorted(meaningful_markers({"+", "++"}) & MINUS_SIGNS), sorted(meaningful_markers({"mild", "severe"}))
    (['-', '--'], ['nil', 'none'])
    """
    signs = MINUS_SIGNS if any(re.fullmatch(r"\d?\(?[+±][-+/)\d]*", word) for word in words) else frozenset()
    return signs if len(words) == 2 and no_and_yes(words) else signs | WORDS_FOR_NONE


def is_typo(rare: str, common: str) -> bool:
    """Return whether `rare` may be a typo of `common`: cut short, or with a letter added, lost, changed or swapped."""
    if re.findall(r"\d+", rare) != re.findall(r"\d+", common) and re.search(r"\d", common):
        return False
    if len(common) < 2 or not any(letter.isalpha() for letter in common):
        return False
    rare_less, common_less = ({word[:at] + word[at + 1 :] for at in range(len(word))} for word in (rare, common))
    swapped = sorted(rare) == sorted(common)
    changed = bool(rare_less & common_less) and (len(common) > 2 or swapped)
    return changed or common in rare_less or rare in common_less or (len(rare) <= 3 and common.startswith(rare))
