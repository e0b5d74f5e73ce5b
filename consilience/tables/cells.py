"""Interpret each cell within its column: as a number in either decimal convention, a word, or a missing value."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.wording import listing, show
from consilience.tables.journal import Journal
from consilience.tables.spelling import MISSING_WORDS, as_text, cased_key_of, key_of, no_and_yes, tidy

# A censored value such as <12.5 is moved this fraction beyond its limit, so that it ranks below a measured 12.5.
_BEYOND_LIMIT = 1e-3
_LIMIT = "(?:<=?|>=?|[≤≥]) ?"
_UNSTATED_LIMIT = r"(?i)[<>≤≥] ?[a-z]+|bdl|blq|bloq|lod|loq|not detected|undetectable"
_PLAIN_LETTERS = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u2014\u00a0\u202f\u2019", "---  '", "\ufeff\u200b\x00"
)
_NOT_A_NUMBER = (
    "which is not a number. Correct it, empty it, or list it with --missing; if the column holds categories, "
    "declare that with --kind"
)


def _number(decimal: str, group: str) -> str:
    """Return the pattern of a number with the given `decimal` mark and thousands separator."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)"
    return rf"(?:{_LIMIT})?[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)? ?%?"


@dataclass(frozen=True)
class Dialect:
    """The user's options for what cannot be detected from a file."""

    encoding: str | None = None
    sheet: str | None = None
    header: tuple[str, ...] = ()
    decimal: str | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    case: str | None = None


class Column:
    """The cells under one header. Each distinct text is examined once, and `codes` maps each row to its text."""

    def __init__(self, cells: pd.Series) -> None:
        self.cells, self.name = cells, str(cells.name)

    @cached_property
    def _factors(self) -> tuple[Integers, pd.Series]:
        codes, distinct = pd.factorize(as_text(self.cells))
        return codes, pd.Series(distinct)

    @property
    def codes(self) -> Integers:
        return self._factors[0]

    @property
    def texts(self) -> pd.Series:
        return self._factors[1]

    @cached_property
    def counts(self) -> Integers:
        return np.bincount(self.codes, minlength=len(self.texts))

    @cached_property
    def typed(self) -> Floats:
        """The value of each cell that the file stores as a number, as Parquet and Excel can, and NaN for the others."""
        if self.cells.dtype.kind in "fiu":
            return self.cells.to_numpy(float, na_value=np.nan)
        if self.cells.dtype.type is Decimal:
            return self.cells.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        if self.cells.dtype == object:
            return np.array([cell if type(cell) in (int, float, Decimal) else np.nan for cell in self.cells], float)
        return np.full(len(self.cells), np.nan)

    @property
    def untyped(self) -> "Column":
        """The cells that are not stored as numbers. Only these are ever parsed."""
        return self._untyped_part or self

    @cached_property
    def _untyped_part(self) -> "Column | None":
        # Caching `self` would make a reference cycle, which keeps a chunk in memory until garbage collection.
        is_typed = ~np.isnan(self.typed)
        return Column(self.cells[~is_typed]) if is_typed.any() else None

    @cached_property
    def plain(self) -> pd.Series:
        """The distinct texts, with their digits, signs and spaces converted to ASCII."""
        texts = self.texts.copy()
        if (other := texts.str.contains("[^ -~]")).any():
            texts[other] = texts[other].str.translate(_PLAIN_LETTERS).str.strip()
        return texts

    @cached_property
    def with_point(self) -> Booleans:
        """Mark the texts that are numbers if the decimal mark is a point."""
        return self.matches(_number(".", ","))

    @cached_property
    def with_comma(self) -> Booleans:
        return self.matches(_number(",", "."))

    @cached_property
    def rough(self) -> Floats:
        """Each row's number by a quick parse, or NaN. This is only used to tell what kind of column this is."""
        numbers = pd.to_numeric(self.plain.str.replace(",", "."), errors="coerce")
        return np.asarray(numbers.to_numpy(float, na_value=np.nan)[self.codes])

    @cached_property
    def has_fractions(self) -> bool:
        return bool((self.rough[np.isfinite(self.rough)] % 1).any())

    def matches(self, pattern: str) -> Booleans:
        return self.plain.str.fullmatch(pattern).to_numpy(bool)


class Cells:
    """Reads the columns of one file. The decimal mark that it detects also applies to later chunks."""

    def __init__(self, source: str, dialect: Dialect, journal: Journal) -> None:
        self.source, self.dialect, self.journal = source, dialect, journal
        self.key = cased_key_of if dialect.case == "matters" else key_of
        self.declared_missing = frozenset(map(key_of, dialect.missing))
        self.kept = frozenset(map(key_of, dialect.keep))
        # Among numbers, a text is looked up in lower case, which is quicker than by its key.
        self.missing = MISSING_WORDS | self.declared_missing | {word.lower() for word in dialect.missing}
        self._missing_numbers = pd.to_numeric([w.replace(",", ".") for w in self.declared_missing], errors="coerce")
        self._marks: dict[str, set[str]] = defaultdict(set)
        self._likely_mark: str | None = "."

    def aside(self) -> "Cells":
        """Return a reader that records nothing in the journal."""
        return Cells(self.source, self.dialect, Journal())

    def survey(self, columns: Iterable[Column], likely_mark: str | None) -> None:
        """Record which decimal marks the unambiguous numbers of these columns use."""
        self._likely_mark = likely_mark
        for column in columns:
            if not self._marks[column.name] and self.is_numeric(column):
                point, comma = column.untyped.with_point, column.untyped.with_comma
                proofs = {".": point & ~comma, ",": comma & ~point}
                self._marks[column.name] = {mark for mark, proof in proofs.items() if proof.any()}

    def missing_texts(self, column: Column) -> Booleans:
        """Mark the distinct texts that would be missing values in a numeric column."""
        return column.plain.str.lower().isin(self.missing).to_numpy(bool)

    def non_numbers(self, column: Column) -> Booleans:
        """Mark the distinct texts that are neither numbers nor missing values."""
        return ~(column.with_point | column.with_comma | self.missing_texts(column))

    def is_numeric(self, column: Column) -> bool:
        """Return whether a column holds at least as many numbers as words. Limits such as <18 count as neither."""
        own = column.untyped
        exact = (own.with_point | own.with_comma) & ~own.matches(f"{_LIMIT}.*")
        numbers = len(column.cells) - len(own.cells) + own.counts[exact].sum()
        # A negative in accounting style, such as (1.50), is not counted as a word, so that parsing refuses it.
        words = self.non_numbers(own)
        return bool(not words.any() or numbers >= own.counts[words & ~own.matches(r"\(?\d+[.,]\d+[-)]")].sum())

    def vocabulary(self, column: Column) -> set[str]:
        """Return the keys of a column's distinct texts, except those that mean a missing value."""
        return {self.key(text) for text in column.texts if key_of(text) not in self.missing}

    def numbers(self, column: Column) -> Floats:
        """Return each row's number, or NaN if it is missing."""
        values = column.typed.copy()
        values[np.isnan(values)] = self._parsed(column.untyped)[column.untyped.codes]
        for number in self._missing_numbers:
            if (marked := values == number).any():
                self.journal.changed("Read as missing", f"{number:g}", column.name, int(marked.sum()))
                values[marked] = np.nan
        return values

    def _parsed(self, column: Column) -> Floats:
        """Parse each distinct text as a number, and record a problem for any that is invalid or ambiguous."""
        text, is_missing = column.plain, self.missing_texts(column)
        point, comma = column.with_point & ~is_missing, column.with_comma & ~is_missing
        if (words := self.non_numbers(column)).any():
            unstated = words & column.matches(_UNSTATED_LIMIT)
            self.refuse(column, unstated, "a result beyond a limit. Write the limit as a number, as in <0.5")
            self.refuse(column, words & ~unstated, _NOT_A_NUMBER)
        self.count_as_missing(column, is_missing)
        marks = self._marks[column.name] or set().union(*self._marks.values())
        mark = self.dialect.decimal or (min(marks) if len(marks) == 1 else None)
        if mark is None:
            # Where the format makes the point likely, only a comma is ambiguous.
            doubt = point & comma & column.matches(".*,.*" if self._likely_mark else ".*[.,].*")
            self.refuse(column, doubt, "whose mark may be decimal or may group thousands. Choose with --decimal")
        digits = text.str.replace("[ '%<>=≤≥]", "", regex=True)
        by_comma = comma & (~point | (mark == ","))
        digits = digits.str.replace(",", "").mask(by_comma, digits.str.replace(".", "").str.replace(",", "."))
        values = digits.where(point | comma).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        values = np.where(column.matches(".*%"), values / 100, values)
        # 1 for a result above its limit, -1 for one below, and 0 for any other text.
        side = (point | comma) * (column.matches(">[^=].*").astype(int) - column.matches("<[^=].*"))
        for at in np.flatnonzero(side):
            self.journal.changed("Read as just beyond the limit", show(text[at]), column.name, column.counts[at])
        return values + side * _BEYOND_LIMIT * np.where(values == 0, 1, np.minimum(np.abs(values), 1e300))

    def words(self, column: Column, spellings: dict[str, Any], meant: Collection[str] = ()) -> Array:
        """Return each cell in its known spelling, or None. A new word joins `spellings` as it is most often written.

        A word that usually marks a missing value is kept as a value if its key is in `meant`.
        """
        texts, values = column.texts.tolist(), np.full(len(column.texts), None)
        absent = (self.missing - self.kept - set(map(key_of, meant))) | self.declared_missing
        for at in sorted(range(len(texts)), key=lambda at: (-column.counts[at], texts[at])):
            if key_of(texts[at]) not in absent:
                values[at] = spelt = spellings.setdefault(self.key(texts[at]), tidy(texts[at]))
                if cased_key_of(texts[at]) != cased_key_of(spelt):
                    change = f"{show(tidy(texts[at]))} as {show(spelt)}"
                    self.journal.changed("Read in another spelling", change, column.name, column.counts[at])
        self.count_as_missing(column, pd.isna(values))
        return values[column.codes]

    def ask_about_case(self, column: Column) -> None:
        """Record a problem if letter case may be all that distinguishes short codes, such as AA, Aa and aa."""
        if self.dialect.case:
            return
        spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for text, count in zip(column.texts, column.counts, strict=True):
            if key_of(text) not in self.missing:
                spellings[key_of(text)][cased_key_of(text)] += count
        for key, counts in spellings.items():
            common = sorted(text for text, count in counts.items() if count >= max(3, sum(counts.values()) / 20))
            irregular = any(re.search("[a-z][A-Z]", text) for text in common)
            is_code = sum(map(str.isalpha, key)) <= 2 or irregular or len(spellings) == 1
            if len(common) > 1 and is_code and not no_and_yes({key}):
                self.journal.problem(
                    f"column {column.name!r} has {listing(common)}, which differ only in letter case. Use "
                    "--case matters if they are different values, or --case ignored if they are one."
                )

    def refuse(self, column: Column, bad: Booleans, reason: str) -> None:
        """Record a problem at the first row whose text is marked `bad`."""
        if bad.any():
            rows = bad[column.codes]
            at, more = int(rows.argmax()), int(rows.sum()) - 1
            where = f"{show(column.texts[column.codes[at]])} in row {column.cells.index[at]}"
            others = f" (and {more:,} more)" if more else ""
            self.journal.problem(f"column {column.name!r} has {where}{others}, {reason}.")

    def count_as_missing(self, column: Column, is_missing: Booleans) -> None:
        """Record in the journal that the marked texts were read as missing values."""
        for at in np.flatnonzero(is_missing):
            if text := tidy(column.texts[at]):
                self.journal.changed("Read as missing", show(text), column.name, column.counts[at])
