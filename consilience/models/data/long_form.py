"""Convert a long table of (item, rater, answer) to a column with one cell per item, to align with other sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from consilience.core.batch import Column, foreign_frame
from consilience.core.numerics import Array, Integers
from consilience.core.readings import Readings
from consilience.core.wording import show

FIELDS = ("item", "rater", "answer")


class Coded(NamedTuple):
    """A dictionary-encoded array: `codes` holds positions in the `distinct` values."""

    codes: Integers
    distinct: Array

    @classmethod
    def of(cls, values: Any) -> "Coded":
        codes, distinct = pd.factorize(values)
        return cls(codes, np.asarray(distinct))

    def values(self) -> Array:
        return self.distinct[self.codes]

    def take(self, rows: Integers) -> "Coded":
        """Select some rows, and keep only the distinct values that occur in them, in order of appearance."""
        codes, used = pd.factorize(self.codes[rows])
        return Coded(codes, self.distinct[used])

    def positions(self, among: Array) -> Integers:
        """Return the position of each value in `among`, or -1 if it is absent."""
        return pd.Index(among, dtype=object).get_indexer(pd.Index(self.distinct, dtype=object))[self.codes]

    def positions_however_spelt(self, among: Array) -> Integers:
        """Like `positions`, but a value without an exact match may match loosely: 7 and "7.0", or "Ann" and "ann "."""
        found = self.positions(among)
        if (found < 0).any():
            spelt = _normalised(among)
            unique = np.flatnonzero(~spelt.duplicated(keep=False))
            matched = np.append(unique, -1)[spelt[unique].get_indexer(_normalised(self.distinct))]
            found = np.where(found < 0, matched[self.codes], found)
        return found


def _normalised(names: Array) -> pd.Index:
    return pd.Index([str(name).strip().casefold().removesuffix(".0") for name in names], dtype=object)


@dataclass(frozen=True, eq=False)
class Sheet:
    """All the answers of a table, sorted by item. Item i has those from `bounds[i]` to `bounds[i + 1]`."""

    bounds: Integers
    raters: Coded
    answers: Coded

    def take(self, items: Integers) -> tuple[Integers, Coded, Coded]:
        """Return the number of answers for each of the `items`, and the rater and value of each of those answers."""
        sizes = self.bounds[items + 1] - self.bounds[items]
        if sizes.sum() == self.bounds[-1] and (np.diff(items) > 0).all():
            return sizes, self.raters, self.answers
        rows = np.arange(sizes.sum()) + np.repeat(self.bounds[items] - sizes.cumsum() + sizes, sizes)
        return sizes, self.raters.take(rows), self.answers.take(rows)


class ItemAnswers:
    """One cell of the grouped column: a reference to the answers for one item of a `sheet`."""

    __slots__ = ("item", "sheet")

    def __init__(self, sheet: Sheet, item: int) -> None:
        self.sheet, self.item = sheet, item

    def __repr__(self) -> str:
        rows = slice(*self.sheet.bounds[self.item : self.item + 2])
        raters, answers = (column.distinct[column.codes[rows]] for column in (self.sheet.raters, self.sheet.answers))
        return "; ".join(f"{show(rater)}: {show(said)}" for rater, said in zip(raters, answers, strict=True))


def is_long(headers: Any) -> bool:
    return headers is not None and set(FIELDS) <= set(headers)


def stands_alone(X: Any, names: Sequence[str] | None) -> bool:
    """Return whether `X` is itself a long table, which is then the fusion's only source."""
    if isinstance(X, Mapping) or not (names is None or (len(names) == 1 and names[0] not in FIELDS)):
        return False
    table = X if isinstance(X, pd.DataFrame) else foreign_frame(X)
    return table is not None and is_long(table.columns) and (table.shape[1] == 3 or not table["item"].is_unique)


def require_labels_by_item(X: Any, y: Any, names: Sequence[str] | None) -> None:
    """Refuse labels with one row per answer, whose row numbers could be mistaken for item names."""
    if not (isinstance(X, Mapping) or stands_alone(X, names)):
        return
    for table in X.values() if isinstance(X, Mapping) else [X]:
        by_answer = isinstance(y, pd.Series) and isinstance(table, pd.DataFrame) and y.index.equals(table.index)
        if by_answer and is_long(table.columns) and table["item"].duplicated().any():
            raise ValueError(
                "y has one row an answer, but a crowd's labels go by item. Give y.groupby(answers['item']).first()."
            )


def grouped(column: Column, subject: str) -> Column:
    """Group a column by item if it is a long table, and otherwise return it unchanged."""
    if isinstance(column.values, pd.DataFrame) and is_long(column.fields):
        return by_item(column.values, subject)
    return column


def by_item(table: pd.DataFrame, subject: str) -> Column:
    """Group the answers by item, in order of appearance. An item whose answers are all empty keeps its place."""
    if table.columns.has_duplicates:
        raise ValueError(f"{subject} has two columns called {show(table.columns[table.columns.duplicated()][0])}.")
    given = table["answer"].notna().to_numpy()
    for field in FIELDS[:2]:
        if (nameless := given & table[field].isna().to_numpy()).any():
            row = show(table.index[nameless.argmax()])
            raise ValueError(f"{subject} has an answer with no {field} in row {row}. Fill it in, or drop the row.")
    item, items = pd.factorize(table["item"])
    order = np.flatnonzero(given)[np.argsort(item[given], kind="stable")]
    bounds = np.append(0, np.bincount(item[given], minlength=len(items)).cumsum())
    sheet = Sheet(bounds, Coded.of(table["rater"].iloc[order]), Coded.of(table["answer"].iloc[order]))
    cells = np.fromiter(map(ItemAnswers, repeat(sheet), range(len(items))), object, len(items))
    cells[np.diff(bounds) == 0] = None
    index = pd.Index(np.asarray(items), name="item")
    # A plain array of labels is ambiguous unless the items' order of appearance is also their sorted order.
    return Column(cells, index=index, unordered=not index.is_monotonic_increasing)


def holds_answers(readings: Readings) -> bool:
    """Return whether the readings came from `by_item`."""
    values = readings.values
    return values.ndim == 1 and values.dtype == object and any(type(cell) is ItemAnswers for cell in values)


def all_answers(readings: Readings) -> Readings:
    """Return all of a crowd's answers as one flat column, without their raters."""
    return Readings(readings.name, triples(readings)[2].values(), None, readings.ledger)


def triples(readings: Readings) -> tuple[Integers, Coded, Coded]:
    """Return the row, the rater and the value of each answer."""
    rows = np.flatnonzero(readings.present())
    cells = readings.values[rows]
    if cells.ndim > 1 or set(map(type, cells)) - {ItemAnswers}:
        found = f"the columns {', '.join(map(show, readings.fields))}" if readings.fields else "other values"
        readings.refuse(f"is a Crowd, but has {found}. Give it a table with the columns 'item', 'rater' and 'answer'.")
    if not len(cells):
        return rows, Coded.of(cells), Coded.of(cells)
    # Rows come from several sheets only if their tables were joined after they had been grouped.
    runs = groupby(cells, attrgetter("sheet"))
    parts = [sheet.take(np.fromiter(map(attrgetter("item"), run), np.intp)) for sheet, run in runs]
    sizes, raters, answers = zip(*parts, strict=True)
    return np.repeat(rows, np.concatenate(sizes)), _concatenated(raters), _concatenated(answers)


def _concatenated(parts: Sequence[Coded]) -> Coded:
    return parts[0] if len(parts) == 1 else Coded.of(np.concatenate([part.values().astype(object) for part in parts]))
