"""Align named arrays, Series and DataFrames row by row, without copying them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_matrix, issparse

from consilience.core.labelled import coordinates_of
from consilience.core.numerics import Array, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import show

#: The name of the RangeIndex of a table that was made from input without an index. Such a table is matched by
#: position. No user's index is likely to have this name.
POSITION = "#position"
# Taking a column out of a DataFrame costs about as much as reading this many of its rows through pandas.
_ROWS_OF_A_COLUMN = 1000
_NO_ORDER = "differing indexes, or a crowd's items in no sorted order"


@dataclass(slots=True)
class Column:
    """The values under one name, left in the user's container until a chunk of them is read.

    `positions` picks columns from a DataFrame. `order` gives the stored row of each row of the batch, or -1.
    An `unordered` column was gathered from a long-format table, which does not determine the order of its rows.
    """

    values: Any
    fields: tuple[Any, ...] | None = None
    index: pd.Index | None = None
    positions: Sequence[int] | None = None
    order: Integers | None = None
    unordered: bool = False
    _numbers: list[Array] | None = field(default=None, init=False, repr=False)

    def read(self, rows: slice) -> Array:
        if self.order is None:
            return self._take(rows)
        order = self.order[rows]
        found = self._take(order[order >= 0])
        if len(found) == len(order):
            return found
        values = np.full((len(order), *found.shape[1:]), np.nan, dtype=found.dtype if found.dtype.kind == "f" else "O")
        values[order >= 0] = found
        return values

    def dtypes(self) -> list[Any]:
        if not isinstance(self.values, pd.DataFrame):
            return []
        return list(self.values.dtypes if self.positions is None else self.values.dtypes.iloc[list(self.positions)])

    def _take(self, rows: slice | Integers) -> Array:
        if isinstance(self.values, np.ndarray):
            return self.values[rows]
        if self._numbers is None:
            is_long = self.values.ndim == 2 and len(self.values) > _ROWS_OF_A_COLUMN * self.values.shape[1]
            is_plain = is_long and all(isinstance(kind, np.dtype) and kind.kind in "fi" for kind in self.dtypes())
            positions = self.positions or range(self.values.shape[-1])
            self._numbers = [self.values.iloc[:, at].to_numpy() for at in positions] if is_plain else []
        if self._numbers:
            return np.array([values[rows] for values in self._numbers]).T
        chunk = self.values.iloc[rows]
        return (chunk if self.positions is None else chunk.iloc[:, self.positions]).to_numpy()


@dataclass(slots=True)
class Batch:
    """Columns whose rows correspond.

    `reordered` says that a bare position does not identify a row: the indexes differed, or a column was `unordered`.
    `reports` caches the reports of some sources on all rows, so that their classifiers run only once.

    A public call does its work inside `with batch:`, at the end of which the ledger issues its warnings.
    """

    columns: dict[Hashable, Column]
    rows: int
    ledger: Ledger
    reordered: bool = False
    reports: Mapping[Hashable, Array] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.ledger.warn()

    @property
    def index(self) -> pd.Index:
        return pd.RangeIndex(self.rows) if self.ledger.index is None else self.ledger.index

    def coordinate(self, **others: Any) -> xr.Coordinates:
        """Return the `sample` coordinate of a result, after any `others`. The levels of a MultiIndex become tuples."""
        return coordinates_of(others | {"sample": self.index.to_flat_index()})

    def readings(self, name: Hashable, rows: slice = slice(0, None)) -> Readings:
        column = self.columns[name]
        return Readings(name, column.read(rows), column.fields, self.ledger, rows.start, column.dtypes)

    def take(self, rows: Integers) -> "Batch":
        """Return some rows as a batch of their own."""
        columns = {n: replace(c, order=rows if c.order is None else c.order[rows]) for n, c in self.columns.items()}
        self.ledger.parts.append(ledger := Ledger(self.ledger.noun, self.index[rows]))
        return Batch(columns, len(rows), ledger, self.reordered)

    def match(self, column: Column, subject: str, *, complete: bool) -> Column:
        """Align a further column, such as the labels, with the rows: by index if both have one, and else by position.

        Its index may be a superset of the batch's. Unless `complete`, it may also be a subset.
        """
        counted = self.index.name == POSITION and self.index.equals(pd.RangeIndex(len(column.values)))
        if column.index is not None and self.ledger.index is not None and not counted:
            require_unique(column.index, subject)
            if not column.index.equals(self.index):
                column.order = column.index.get_indexer(self.index)
                absent = column.order < 0
                if absent.any() and (complete or (~absent).sum() < len(column.index)):
                    raise ValueError(
                        f"{subject} has no entry for row {self.ledger.row(int(absent.argmax()))}. Give it the same "
                        "index as the input, or pass a plain array to match by position."
                    )
        elif self.reordered:
            raise ValueError(
                f"{subject} is a plain array, while the input has {_NO_ORDER}, so their rows cannot be matched. "
                "Give it an index too, as a Series."
            )
        elif len(column.values) != self.rows:
            raise ValueError(f"{subject} has {len(column.values)} rows, but the input has {self.rows}. Give one a row.")
        return column


def as_array(values: Any, subject: str) -> Array:
    """Make an array in which None, NaN and masked entries all still read as missing."""
    if type(values) is not np.ndarray:
        if issparse(values):
            raise TypeError(f"{subject} is sparse, which cannot tell zero from missing. Call .toarray() on it.")
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float if values.dtype.kind in "fiu" else object), np.nan)
        elif isinstance(values, list | tuple):
            values = _from_rows(values, subject)
        elif hasattr(values, "detach"):
            # A torch tensor, whose gradient, device or narrow floats NumPy would refuse.
            values = (values.double() if values.is_floating_point() else values).detach().cpu().numpy()
        values = np.asarray(values)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {subject} holds complex numbers. Give their parts as columns.")
    return values


def _from_rows(rows: Sequence[Any], subject: str) -> Array:
    widths = {len(row) for row in rows if isinstance(row, list | tuple | np.ndarray)}
    if len(widths) == 1:
        rows = [[None] * max(widths) if pd.isna(row) is True else row for row in rows]
    try:
        values = np.array(rows)
    except ValueError:
        sizes = [np.size(row) for row in rows]
        odd = next((row for row, size in enumerate(sizes) if size != sizes[0]), 0)
        raise ValueError(
            f"{subject} has {sizes[odd]} values in row {odd} but {sizes[0]} in row 0. Give every row the same number."
        ) from None
    # NumPy would turn the NaN of ["car", nan] into the word "nan".
    return np.array(rows, dtype=object) if values.dtype.kind in "US" else values


def foreign_frame(values: Any) -> pd.DataFrame | None:
    """Convert another library's data frame, such as Polars or Arrow, to pandas. Return None for anything else."""
    if isinstance(values, np.ndarray | Mapping | list | pd.DataFrame | pd.Series):
        return None
    import narwhals

    frame = narwhals.from_native(values, pass_through=True)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    return frame.to_pandas() if isinstance(frame, narwhals.DataFrame) else None


def column_of(values: Any, subject: str) -> Column:
    """Wrap an array, list, Series, DataFrame or DataArray. A sparse matrix becomes an array of its rows."""
    if issparse(values) and values.ndim == 2:
        return Column(np.fromiter(csr_matrix(values), object, values.shape[0]))
    if (frame := foreign_frame(values)) is not None:
        return Column(frame, tuple(frame.columns))
    if isinstance(values, xr.DataArray) and values.ndim in (1, 2):
        values = values.transpose("sample", ...) if "sample" in values.dims else values
        names = values.indexes.get(values.dims[1]) if values.ndim == 2 else None
        fields = None if names is None else tuple(names)
        return Column(as_array(values.to_numpy(), subject), fields, values.indexes.get(values.dims[0]))
    if isinstance(values, pd.Series):
        plain = isinstance(values.dtype, np.dtype)
        return Column(as_array(values.to_numpy(), subject) if plain else values, index=values.index)
    if isinstance(values, pd.DataFrame):
        return Column(values, tuple(values.columns), values.index)
    array = as_array(values, subject)
    if array.ndim not in (1, 2):
        raise ValueError(f"{subject} has shape {array.shape}. Give one value or one vector for each row, as in [x].")
    return Column(array)


def require_unique(index: pd.Index, subject: str) -> None:
    # Asking for the order first lets pandas settle a sorted index without building a hash table.
    if not (index.is_monotonic_increasing and index.is_unique) and index.has_duplicates:
        raise ValueError(
            f"{subject} has the duplicate index {show(index[index.duplicated()][0])}, so its rows cannot be told "
            "apart. Drop the repeated rows, or call reset_index(drop=True)."
        )


def align(columns: Mapping[Hashable, Column], noun: str) -> Batch:
    """Join indexed columns on the union of their indexes, in order of appearance, and plain arrays by position."""
    if not columns:
        raise ValueError(f"The input holds no {noun.lower()}. Give at least one; its values may be NaN.")
    labelled = {name: column.index for name, column in columns.items() if column.index is not None}
    first = next(iter(labelled or columns))
    index: Any = labelled.get(first)
    reordered = any(column.unordered for column in columns.values())
    for name, own in labelled.items():
        require_unique(own, f"{noun} {show(name)}")
        if not own.equals(index):
            index, reordered = index.union(own, sort=False), True
    rows = len(columns[first].values) if index is None else len(index)
    for name, column in columns.items():
        if column.index is not None:
            column.order = column.index.get_indexer(index) if reordered else None
        elif reordered:
            raise ValueError(
                f"{noun} {show(name)} is a plain array, while the others have {_NO_ORDER}, so its rows cannot "
                "be matched. Give it an index too, as a Series or DataFrame."
            )
        elif len(column.values) != rows:
            raise ValueError(
                f"{noun} {show(name)} has {len(column.values)} rows, but {show(first)} has {rows}. "
                "Write NaN for missing rows, or give each an index, as a Series or DataFrame."
            )
    return Batch(dict(columns), rows, Ledger(noun, index), reordered)
