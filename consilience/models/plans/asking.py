"""Ask a user's function for one source's readings, so that a failure costs only its own rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.batch import Column, column_of
from consilience.core.numerics import Array, Booleans, Integers
from consilience.core.wording import show

_FAILED = "failed in {rows}, with {values}. It was paid for there, and counts as missing."


class Service:
    """Collects what `function` returns for the rows of `index`, as a column in which the rest are missing."""

    def __init__(self, name: str, function: Callable[[pd.Index], Any], index: pd.Index, batch_size: int) -> None:
        self._name, self._function, self._index, self._batch_size = name, function, index, batch_size
        self._parts: list[Array] = []
        self._fields: tuple[Any, ...] | None = None
        self._order, self._count = np.full(len(index), -1), 0
        self.failed: Booleans = np.zeros(len(index), dtype=bool)
        self.errors: list[str] = []

    def ask(self, rows: Integers) -> None:
        for start in range(0, len(rows), self._batch_size):
            self._call(rows[start : start + self._batch_size])

    def column(self) -> Column | None:
        return Column(np.concatenate(self._parts), self._fields, order=self._order) if self._parts else None

    def note_failures(self, ledger: Any) -> None:
        ledger.note(self._name, _FAILED, self.failed, 0, self.errors[:100])

    def _call(self, rows: Integers) -> None:
        try:
            answer = self._function(self._index[rows])
        except Exception as error:  # noqa: BLE001 (a service may fail in any way)
            if len(rows) == 1:
                self.failed[rows] = True
                self.errors.append(f"{type(error).__name__}: {error}")
            else:
                for half in np.array_split(rows, 2):
                    self._call(half)
            return
        self._keep(rows, answer)

    def _keep(self, rows: Integers, answer: Any) -> None:
        subject, asked = f"The function of source {show(self._name)}", self._index[rows]
        is_records = isinstance(answer, list) and any(isinstance(one, dict) for one in answer)
        column = column_of(pd.DataFrame([one or {} for one in answer]) if is_records else answer, subject)
        if not is_records and column.index is not None and _names_rows(column.index, asked):
            column.order = column.index.get_indexer(asked)
        if column.order is None and len(column.values) != len(rows):
            raise ValueError(
                f"{subject} returned {len(column.values)} readings for {len(rows)} rows. Return one a row."
            )
        values = column.read(slice(0, len(rows)))
        if pd.isna(values).all():
            return
        if column.fields and self._fields and column.fields != self._fields:
            # A batch has only the fields that some row of it has, such as a confidence.
            fields = tuple(dict.fromkeys([*self._fields, *column.fields]))
            self._parts = [_in_fields(part, self._fields, fields) for part in self._parts]
            values, self._fields = _in_fields(values, column.fields, fields), fields
        self._fields = self._fields or column.fields
        self._order[rows] = self._count + np.arange(len(rows))
        self._count += len(rows)
        self._parts.append(values)


def _in_fields(values: Array, own: tuple[Any, ...], wanted: tuple[Any, ...]) -> Array:
    return values if own == wanted else pd.DataFrame(values, columns=own).reindex(columns=wanted).to_numpy()


def _names_rows(index: pd.Index, asked: pd.Index) -> bool:
    """Tell whether an answer's index says which of the `asked` rows it is about, and does not merely count them."""
    counts = index.name is None and asked.name is not None and index.equals(pd.RangeIndex(len(index)))
    return bool(not counts and index.is_unique and index.isin(asked).all())
