"""Call a user's function for one source's readings, so that an exception loses only the rows that cause it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.batch import Column, column_of
from consilience.core.numerics import Array, Booleans, Integers
from consilience.core.wording import show

_FAILED = "failed in {rows}, with {values}. It counts as missing there."
_DOWN = "failed in {rows}, with {values}. It seemed to be down, so it was not called again, and counts as missing."
# After this many consecutive failed calls, single rows are sent in random order, since a run of bad rows looks like an
# outage. If as many of those fail too, the service is taken to be down.
_PATIENCE = 16


class Service:
    """Collects what `function` returns for the rows of `index`, as a column in which the rest are missing."""

    def __init__(self, name: str, function: Callable[[pd.Index], Any], index: pd.Index, batch_size: int) -> None:
        self._name = name
        self._function = function
        self._index = index
        self._batch_size = batch_size
        self._parts: list[Array] = []
        self._fields: tuple[Any, ...] | None = None
        self._order = np.full(len(index), -1)
        self._count = 0
        self._failures = 0
        self._rng = np.random.default_rng(0)
        self.sent: Integers = np.zeros(len(index), dtype=int)
        self.failed: Booleans = np.zeros(len(index), dtype=bool)
        self.errors: list[str] = []

    def ask(self, rows: Integers) -> None:
        """Request the rows in batches. A batch that fails is halved and sent again, unless the service is down."""
        self.failed[rows] = True
        pending = [rows[start : start + self._batch_size] for start in range(0, len(rows), self._batch_size)][::-1]
        while pending and self._failures < 2 * _PATIENCE:
            batch = pending.pop() if self._failures < _PATIENCE else self._pop_random_row(pending)
            if not self._call(batch) and len(batch) > 1:
                pending += np.array_split(batch, 2)[::-1]

    def column(self) -> Column | None:
        return Column(np.concatenate(self._parts), self._fields, order=self._order) if self._parts else None

    def note_failures(self, ledger: Any) -> None:
        ledger.note(self._name, _FAILED if self._failures < 2 * _PATIENCE else _DOWN, self.failed, 0, self.errors[:100])

    def _pop_random_row(self, pending: list[Integers]) -> Integers:
        sizes = np.array(list(map(len, pending)))
        at = self._rng.choice(len(pending), p=sizes / sizes.sum())
        drawn = np.arange(sizes[at]) == self._rng.integers(sizes[at])
        batch = pending.pop(at)
        if len(batch) > 1:
            pending.insert(at, batch[~drawn])
        return batch[drawn]

    def _call(self, rows: Integers) -> bool:
        self.sent[rows] += 1
        try:
            answer = self._function(self._index[rows])
        except Exception as error:  # noqa: BLE001 (a service may fail in any way)
            self._failures += 1
            if len(rows) == 1:
                self.errors.append(f"{type(error).__name__}: {error}")
            return False
        self._failures = 0
        self.failed[rows] = False
        self._keep(rows, answer)
        return True

    def _keep(self, rows: Integers, answer: Any) -> None:
        subject = f"The function of source {show(self._name)}"
        asked = self._index[rows]
        is_records = isinstance(answer, list) and any(isinstance(one, dict) for one in answer)
        column = column_of(pd.DataFrame([one or {} for one in answer]) if is_records else answer, subject)
        if not is_records and column.index is not None and _names_rows(column.index, asked):
            column.order = column.index.get_indexer(asked)
        if column.order is None and len(column.values) != len(rows):
            raise ValueError(
                f"{subject} returned {len(column.values)} readings for {len(rows)} rows. Return one per row."
            )
        values = column.read(slice(0, len(rows)))
        if pd.isna(values).all():
            return
        if column.fields and self._fields and column.fields != self._fields:
            # A batch of records has only the fields that occur in it, so an optional one such as a confidence may be
            # new.
            fields = tuple(dict.fromkeys([*self._fields, *column.fields]))
            self._parts = [_in_fields(part, self._fields, fields) for part in self._parts]
            values = _in_fields(values, column.fields, fields)
            self._fields = fields
        self._fields = self._fields or column.fields
        self._order[rows] = self._count + np.arange(len(rows))
        self._count += len(rows)
        self._parts.append(values)


def _in_fields(values: Array, own: tuple[Any, ...], wanted: tuple[Any, ...]) -> Array:
    return values if own == wanted else pd.DataFrame(values, columns=own).reindex(columns=wanted).to_numpy()


def _names_rows(index: pd.Index, asked: pd.Index) -> bool:
    """Tell whether a result's index identifies the `asked` rows, and is not merely a default RangeIndex."""
    counts = index.name is None and asked.name is not None and index.equals(pd.RangeIndex(len(index)))
    return bool(not counts and index.is_unique and index.isin(asked).all())
