"""A table of (item, rater, answer) as a column with one cell an item, so that it lines up with any other source."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.batch import Column
from consilience.core.numerics import Array, Integers
from consilience.core.readings import Readings
from consilience.core.wording import show

FIELDS = ("item", "rater", "answer")


class ItemAnswers:
    """What the raters said about one item."""

    __slots__ = ("answers", "raters")

    def __init__(self, raters: Array, answers: Array) -> None:
        self.raters, self.answers = raters, answers

    def __repr__(self) -> str:
        return "; ".join(f"{show(rater)}: {show(said)}" for rater, said in zip(self.raters, self.answers, strict=True))


def is_long(headers: Any) -> bool:
    return headers is not None and set(FIELDS) <= set(headers)


def stands_alone(X: Any, names: Sequence[str] | None) -> bool:
    """Tell whether `X` is itself a table in the long form, for a fusion whose only source is a crowd."""
    is_sole = names is None or (len(names) == 1 and names[0] not in FIELDS)
    return is_sole and isinstance(X, pd.DataFrame) and X.shape[1] == len(FIELDS) and is_long(X.columns)


def grouped(column: Column, subject: str) -> Column:
    """Bring a column to one cell an item, if it is a table in the long form."""
    return (
        by_item(column.values, subject)
        if isinstance(column.values, pd.DataFrame) and is_long(column.fields)
        else column
    )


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
    raters, answers = (table[field].iloc[order].to_numpy() for field in FIELDS[1:])
    bounds = pairwise(np.searchsorted(item[order], np.arange(len(items) + 1)).tolist())
    cells = (ItemAnswers(raters[start:stop], answers[start:stop]) if stop > start else None for start, stop in bounds)
    return Column(np.fromiter(cells, object, len(items)), index=pd.Index(np.asarray(items), name="item"))


def holds_answers(readings: Readings) -> bool:
    """Tell whether some readings came from `by_item`."""
    values = readings.values
    return values.ndim == 1 and values.dtype == object and any(type(cell) is ItemAnswers for cell in values)


def all_answers(readings: Readings) -> Readings:
    """Return a crowd's answers one after another, whoever gave them."""
    return Readings(readings.name, triples(readings)[2], None, readings.ledger)


def triples(readings: Readings) -> tuple[Integers, Array, Array]:
    """Return the row, the rater and the value of each answer."""
    rows = np.flatnonzero(readings.present())
    cells = readings.values[rows]
    if cells.ndim > 1 or not all(type(cell) is ItemAnswers for cell in cells):
        found = f"the columns {', '.join(map(show, readings.fields))}" if readings.fields else "other values"
        readings.refuse(f"is a Crowd, but has {found}. Give it a table with the columns 'item', 'rater' and 'answer'.")
    if not len(cells):
        return rows, np.empty(0, object), np.empty(0, object)
    raters, answers = [cell.raters for cell in cells], [cell.answers for cell in cells]
    return np.repeat(rows, list(map(len, raters))), np.concatenate(raters), np.concatenate(answers)
