"""What one source or node supplied for a run of rows, with the means to complain about it."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy.sparse import issparse, vstack

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.wording import listing, show

_UNFAMILIAR = "is unlike anything that it read in fit in {rows}. Those readings are unfamiliar, and count as missing."


@dataclass(slots=True)
class Ledger:
    """How one call names its rows, and what it has to warn of. Chunks on any thread may add to it."""

    noun: str
    index: pd.Index | None
    notes: list[tuple[Hashable, str, int, int, list[Any]]] = field(default_factory=list)
    #: The positions of rows in which a source's reading was set aside as unlike any in training.
    unfamiliar: list[tuple[Hashable, Integers]] = field(default_factory=list)
    #: Warnings about the call as a whole. A string is issued as a `UserWarning`, and a `Warning` with its own class.
    remarks: list[str | Warning] = field(default_factory=list)
    #: The ledgers of any rows that were taken out of the call and handled separately.
    parts: list["Ledger"] = field(default_factory=list)
    #: Whether to give no warning, because a later call on the same rows will.
    quiet: bool = False

    def row(self, position: int) -> str:
        return show(position if self.index is None else self.index[position])

    def note(self, name: Hashable, problem: str, rows: Booleans, start: int, values: list[Any] | None = None) -> None:
        """Record a `problem` in some `rows` of a chunk. Its text may hold {rows} and {values}."""
        if np.count_nonzero(rows) and not self.quiet:
            self.notes.append((name, problem, int(rows.sum()), start + int(rows.argmax()), values or []))

    def warn(self) -> None:
        """Give one warning for each problem, however many chunks met it."""
        if not (self.notes or self.remarks or self.parts):
            return
        merged: dict[tuple[Hashable, str], tuple[int, int, list[Any]]] = {}
        for name, problem, count, first, values in sorted(self.notes, key=lambda note: note[3]):
            total, earliest, seen = merged.get((name, problem), (0, first, []))
            merged[name, problem] = total + count, earliest, seen + values
        texts: list[str | Warning] = []
        for (name, problem), (count, first, values) in merged.items():
            rows = f"{count} row{'s' * (count != 1)} (first: {self.row(first)})"
            text = problem.format(rows=rows, values=listing(dict.fromkeys(values)))
            texts.append(text if name is None else f"{self.noun} {show(name)} {text}")
        texts += self.remarks
        parts = self.parts
        self.notes, self.remarks, self.parts = [], [], []
        for text in texts:
            warnings.warn(text, stacklevel=_levels_to_caller())
        for part in parts:
            part.warn()


def _levels_to_caller() -> int:
    """Return the `stacklevel` that points a warning at the user's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if not name.startswith("consilience.")), 1)


@dataclass(slots=True)
class Readings:
    """The raw values of one source in consecutive rows.

    Attributes
    ----------
    values : (rows,) or (rows, fields) array
        As the user gave them, with NaN or None where missing. Never change them.
    fields : tuple or None
        The names of the columns, if they have any.
    """

    name: Hashable
    values: Array
    fields: tuple[Any, ...] | None
    ledger: Ledger
    start: int = 0
    #: Returns the types that the fields had in the user's table, if they came from one.
    dtypes: Callable[[], list[Any]] | None = None

    def refuse(self, problem: str) -> NoReturn:
        """Raise an error that names the source."""
        raise ValueError(f"{self.ledger.noun} {show(self.name)} {problem}")

    def reject(self, bad: Booleans, mend: str) -> None:
        """Raise an error that names the first value marked in `bad`, if there is one, and its row."""
        if np.count_nonzero(bad):
            where = np.unravel_index(bad.argmax(), bad.shape)
            value = self.values[where[: self.values.ndim]]
            shown = f"[{listing(value)}]" if isinstance(value, np.ndarray) else show(value)
            self.refuse(f"has {shown} in row {self.ledger.row(self.start + int(where[0]))}. {mend}")

    def note(self, rows: Booleans, problem: str, values: list[Any] | None = None) -> None:
        """Have the call warn once about some `rows`; see `Ledger.note`."""
        self.ledger.note(self.name, problem, rows, self.start, values)

    def set_aside(self, rows: Booleans, problem: str = _UNFAMILIAR, values: list[Any] | None = None) -> Booleans:
        """Mark some `rows` as unfamiliar, in the result and in a warning, and return them."""
        if np.count_nonzero(rows):
            self.ledger.unfamiliar.append((self.name, self.start + np.flatnonzero(rows)))
            self.note(rows, problem, values)
        return rows

    def is_sparse(self) -> bool:
        """Whether each row is one row of a sparse matrix."""
        is_column = self.values.dtype == object and self.values.size == len(self.values)
        return is_column and any(map(issparse, self.values.ravel()[self.present()][:1]))

    def hashes(self) -> Array:
        """Return a number for each row, which is the same for equal rows."""
        values = self.values
        if self.is_sparse():
            matrix, values = vstack(values.ravel()[self.present()]), np.zeros(len(values))
            values[self.present()] = matrix @ np.cos(np.arange(matrix.shape[1]))
        frame = pd.DataFrame(values.astype(float) if values.dtype.kind in "fiub" else values.astype(str))
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    def present(self) -> Booleans:
        """Mark the rows that hold at least one value."""
        given = self.values == self.values if self.values.dtype.kind == "f" else ~pd.isna(self.values)
        return given if given.ndim == 1 else given.any(axis=1)

    def incomplete(self) -> Booleans:
        """Mark the rows that hold some of their values, but not all."""
        gaps = np.isnan(self.numbers())
        return np.asarray(gaps.any(axis=1) & ~gaps.all(axis=1))

    def single(self) -> Array:
        """Return the values of a source that gives one value a row."""
        if self.values.ndim == 1:
            return self.values
        if self.values.shape[1] != 1:
            self.refuse(
                f"has {self.values.shape[1]} columns, but its kind takes one value a row. "
                "Give one column, or declare it as Features() or Scores()."
            )
        return self.values[:, 0]

    def numbers(self) -> Floats:
        """Return the values as floats of shape (rows, fields), with NaN where missing."""
        values = self.values[:, None] if self.values.ndim == 1 else self.values
        if values.dtype.kind in "fiub":
            return values.astype(np.float64, copy=False)
        missing = pd.isna(values)
        flat = pd.to_numeric(np.where(missing, np.nan, values.astype(object)).ravel(), errors="coerce")
        numbers = np.asarray(flat, dtype=np.float64).reshape(values.shape)
        self.reject(np.isnan(numbers) & ~missing, "A number was expected: correct it, or write NaN if it is missing.")
        return numbers
