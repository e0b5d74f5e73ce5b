"""Detect rows that are not samples: empty rows, totals, and the units below a header."""

from collections.abc import Collection

import numpy as np

from consilience.core.numerics import Booleans
from consilience.core.wording import listing
from consilience.tables.cells import Cells, Column

_TOTAL = r"(?i)(?:grand |sub-?)?(?:totals?|sums?|means?|averages?|overall)(?: \(.*\))?:?"
# These may also be ids, so they count only in a table that has a total.
_BESIDE_TOTAL = r"(?i)(?:sd|s\.d\.|sem|std|st\.? ?dev|standard deviation|median|min(?:imum)?|max(?:imum)?|count|n):?"
# A sum needs this many terms, since one of a few numbers may equal the sum of the others by chance.
_MANY_TERMS, _ROUNDING = 8, 1e-4
# A unique value is unusual if its column has at most this many, and its values occur this often on average.
_MOST_ALONE, _REPEATS = 3, 4
_HEAD_ROWS = 100


def totals(first: Column, ids: Column | None, cells: Cells) -> Booleans:
    """Mark the rows that start with a word such as Total, in a column where it cannot be a reading."""
    marked = np.zeros(len(first.cells), dtype=bool)
    for column in filter(None, [ids, first]):
        if column.cells.dtype.kind not in "fiu" and (column is ids or cells.is_numeric(column)):
            is_total = column.matches(_TOTAL)
            marked |= (is_total | (is_total.any() & column.matches(_BESIDE_TOTAL)))[column.codes]
    return marked


def sums(numeric: Collection[Column], others: Collection[Column], cells: Cells) -> Booleans:
    """Mark the row that has no words, and whose numbers are each the sum of the rest of their column."""
    rows = len(next(iter([*numeric, *others])).cells)
    possible, shown = np.ones(rows, dtype=bool), np.zeros(rows, dtype=bool)
    for column in others:
        possible &= cells.missing_texts(column)[column.codes]
    for column in numeric:
        if not (possible.any() and (~cells.non_numbers(column.untyped)).all()):
            return np.zeros(rows, dtype=bool)
        values = column.rough
        is_sum = np.isclose(values, np.nansum(values) - values, rtol=_ROUNDING, atol=0)
        possible &= is_sum | np.isnan(values)
        shown |= is_sum & ((values > 0).sum() > _MANY_TERMS) & (values >= np.nanmax(values, initial=0))
    return possible & shown


def unread(columns: Collection[Column], cells: Cells, meant: Collection[str]) -> Booleans:
    """Mark the rows that have only missing values in these columns. The words in `meant` count as real values."""
    marked = np.ones(len(next(iter(columns)).cells), dtype=bool)
    for column in columns:
        if marked.any():
            own, is_typed = column.untyped, ~np.isnan(column.typed)
            is_missing = cells.missing_texts(own) & (
                cells.is_numeric(column) | ~own.plain.str.lower().isin(meant).to_numpy(bool)
            )
            marked[~is_typed] &= is_missing[own.codes]
            marked[is_typed] = False
    return marked


def units(numeric: Collection[Column], others: Collection[Column], ids: Column | None, cells: Cells) -> Booleans:
    """Mark the rows without an id that have words where numbers belong, and no number.

    One such word beside other readings is a typo. Rows of several words just below the header may have an id.
    """
    rows = len(next(iter([*numeric, *others])).cells)
    words, numbers = np.zeros((2, rows), dtype=int)
    for column in numeric:
        is_typed, own = ~np.isnan(column.typed), column.untyped
        words[~is_typed] += cells.non_numbers(own)[own.codes]
        numbers[~is_typed] += (own.with_point | own.with_comma)[own.codes]
        numbers += is_typed
    marked = (words > 0) & (numbers == 0)
    if marked.any():
        familiar = sum((~cells.missing_texts(own) & (own.counts > 1))[own.codes] for own in others)
        leading = np.logical_and.accumulate(words * marked > 1) & (next(iter(numeric)).cells.index < _HEAD_ROWS)
        marked &= (familiar == 0) & (leading | (True if ids is None else cells.missing_texts(ids)[ids.codes]))
    return marked


def unlike_the_rest(columns: Collection[Column], ids: Column | None, cells: Cells, known: Collection[str]) -> Booleans:
    """Mark the rows whose categories occur in no other row and that have no id. If such a row has an id, ask.

    Values that are `known` to be real never count.
    """
    alone, shared = np.zeros((2, len(next(iter(columns)).cells)), dtype=int)
    for column in columns:
        filled = ~cells.missing_texts(column)
        single = filled & (column.counts == 1)
        if single.sum() <= _MOST_ALONE and _REPEATS * filled.sum() <= column.counts[filled].sum():
            keys = [cells.key(text) for text in column.texts]
            single &= np.array([keys.count(key) == 1 and key not in known for key in keys])
            alone += single[column.codes]
            shared += (filled & ~single)[column.codes]
    odd = (alone >= 2) & (shared == 0)
    unnamed = np.zeros_like(odd) if ids is None else cells.missing_texts(ids)[ids.codes]
    for at in np.flatnonzero(odd & ~unnamed):
        row = [column.texts[column.codes[at]] for column in columns]
        cells.journal.problem(
            f"row {next(iter(columns)).cells.index[at]} has {listing(filter(None, row), 5)}, unlike any other row. "
            "If it is a total or gives units, delete it; if it is a sample, list its values with --keep."
        )
    return odd & unnamed
