"""What a cell means: a number in either decimal convention, a word in any letter case, or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Array, Floats
from consilience.core.wording import show

MISSING_WORDS = frozenset(
    [
        "",
        "na",
        "n/a",
        "n.a.",
        "nan",
        "#n/a",
        "#na",
        "<na>",
        "null",
        "none",
        "nil",
        "missing",
        "?",
        ".",
        "-",
        "--",
        "\u2013",
        "\u2014",
        "\\n",
    ]
)
# These may just as well be the name of a class.
DOUBTFUL_WORDS = frozenset(["na", "none", "null", "nil", "missing", "-"])


def _number(decimal: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)".replace(r"\u2019", "\u2019")
    return rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)? ?%?"


_PATTERNS = {".": _number(".", ","), ",": _number(",", ".")}


def tidy(text: str) -> str:
    """Drop invisible marks and stray spaces, and write each accented letter in one way."""
    return " ".join(re.sub("[\ufeff\u200b\x00]", "", unicodedata.normalize("NFC", text)).split())


def key_of(value: Any) -> str:
    """Return what all spellings of one word, or of one whole number, have in common."""
    key = unicodedata.normalize("NFKC", tidy(str(value))).casefold()
    return re.sub(r"^(-?\d+)[.,]0+$|^([^.]*[^\W\d])\.$", r"\1\2", key)


def as_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":
        column = column.convert_dtypes()
    return column.astype("string[pyarrow]").fillna("").str.strip()


class Cells:
    """Reads the columns of one file. What it learns of the decimal mark holds for the chunks that follow."""

    def __init__(self, source: str, decimal: str | None, missing: Iterable[str], keep: Iterable[str]) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"--decimal is {decimal!r}. Give '.' or ','.")
        self.source, self._given, self._likely = source, decimal, None
        self._marks: dict[str, set[str]] = {}
        self.declared_missing, self.kept = frozenset(map(key_of, missing)), frozenset(map(key_of, keep))
        self.missing = MISSING_WORDS | self.declared_missing

    def survey(self, frame: pd.DataFrame, headers: Iterable[str]) -> None:
        """Note which decimal marks the numbers under these headers prove."""
        self._likely = frame.attrs.get("decimal", ".")
        for header in headers:
            if not self._marks.get(header) and not _is_typed(frame[header]):
                text = _distinct(frame[header])[1]
                dot, comma = (text.str.fullmatch(pattern) for pattern in _PATTERNS.values())
                self._marks[header] = {mark for mark, only in [(".", dot & ~comma), (",", comma & ~dot)] if only.any()}

    def is_numeric(self, column: pd.Series) -> bool:
        """Tell whether at least half of what a column holds is numbers."""
        if _is_typed(column):
            return True
        codes, text = _distinct(column)
        numeric = (text.str.fullmatch(_PATTERNS["."]) | text.str.fullmatch(_PATTERNS[","])).to_numpy(bool)
        return 2 * numeric[codes].sum() >= (~text.str.lower().isin(self.missing)).to_numpy()[codes].sum()

    def numbers(self, column: pd.Series) -> Floats:
        if _is_typed(column) and not self.declared_missing:
            return column.to_numpy(float, na_value=np.nan)
        codes, text = _distinct(column)
        absent = text.str.lower().isin(self.missing).to_numpy()
        dot, comma = (text.str.fullmatch(pattern).to_numpy(bool) & ~absent for pattern in _PATTERNS.values())
        self._refuse(
            column,
            ~(dot | comma | absent)[codes],
            "which is not a number. Correct it, empty it, or list it with --missing; "
            "if the column holds categories, say so with --kind",
        )
        unsure = dot & comma & text.str.contains("[.,]").to_numpy(bool)
        marks = self._marks.get(str(column.name)) or set().union(*self._marks.values())
        mark = "." if _is_typed(column) else self._given or (min(marks) if len(marks) == 1 else None)
        if mark is None:
            # Where the format makes the point likely, only a comma needs explaining.
            doubt = unsure & (text.str.contains(",").to_numpy(bool) | (self._likely is None))
            self._refuse(
                column, doubt[codes], "whose mark may be decimal or may group thousands. Say which with --decimal"
            )
        by_comma = comma & (~dot | (mark == ","))
        plain = text.str.replace("[ '\u2019%]", "", regex=True)
        plain = plain.str.replace(",", "").where(~by_comma, plain.str.replace(".", "").str.replace(",", "."))
        values = plain.mask(absent).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        return np.where(text.str.endswith("%").to_numpy(bool), values / 100, values)[codes]

    def words(self, column: pd.Series, spellings: dict[str, Any], *, labels: bool = False) -> Array:
        """Return each cell in its known spelling, or None. A new word joins `spellings` as it is most often written.

        Among `labels`, a word such as NA is a class, unless it was declared missing.
        """
        codes, distinct = pd.factorize(as_text(column))
        missing = (self.missing - DOUBTFUL_WORDS | self.declared_missing) if labels else self.missing
        values = np.full(len(distinct), None)
        for at in np.argsort(-np.bincount(codes, minlength=len(distinct)), kind="stable"):
            text = distinct[at]
            key = key_of(text)
            if key not in self.declared_missing and (key in spellings or key in self.kept or key not in missing):
                values[at] = spellings.setdefault(key, tidy(text))
        return values[codes]

    def _refuse(self, column: pd.Series, bad: Array, reason: str) -> None:
        if bad.any():
            at = int(bad.argmax())
            where = f"column {column.name!r} has {show(column.iloc[at])} in row {column.index[at]}"
            raise ValueError(f"{self.source}: {where}, {reason}.")


def _is_typed(column: pd.Series) -> bool:
    """Tell whether the file itself says that these are numbers, as Parquet and Excel can."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float")
    return column.dtype.kind in "fiu"


def _distinct(column: pd.Series) -> tuple[Array, pd.Series]:
    codes, distinct = pd.factorize(as_text(column))
    return codes, pd.Series(distinct).str.replace("\u2212", "-").str.replace("[\u00a0\u202f]", " ", regex=True)
