"""The raw values of one source or node in a chunk of rows, and the errors and warnings about them."""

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

_UNFAMILIAR = "is unlike anything seen in fit in {rows}. Those readings are flagged unfamiliar, and count as missing."


@dataclass(slots=True)
class Ledger:
    """Collects the warnings of one public call, and names its rows in them. Chunks on any thread may add to it."""

    noun: str
    index: pd.Index | None
    notes: list[tuple[Hashable, str, int, int, list[Any]]] = field(default_factory=list)
    #: The positions of rows in which a source's reading was set aside as out of distribution.
    unfamiliar: list[tuple[Hashable, Integers]] = field(default_factory=list)
    #: Warnings about the call as a whole. A string is issued as a `UserWarning`, and a `Warning` with its own class.
    remarks: list[str | Warning] = field(default_factory=list)
    #: The ledgers of any rows that were taken out of the call and handled separately.
    parts: list["Ledger"] = field(default_factory=list)
    #: Whether to drop the notes, because another call on the same rows warns of them.
    quiet: bool = False

    def row(self, position: int) -> str:
        return show(position if self.index is None else self.index[position])

    def note(self, name: Hashable, problem: str, rows: Booleans, start: int, values: list[Any] | None = None) -> None:
        """Record a `problem` in some `rows` of a chunk. Its text may hold {rows} and {values}."""
        if np.count_nonzero(rows) and not self.quiet:
            self.notes.append((name, problem, int(rows.sum()), start + int(rows.argmax()), values or []))

    def warn(self) -> None:
        """Issue one warning for each problem, however many chunks had it."""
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
        for message in texts:
            warnings.warn(message, stacklevel=_levels_to_caller())
        for part in parts:
            part.warn()


def _levels_to_caller() -> int:
    """Return the `stacklevel` that points a warning at the user's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if not name.startswith("consilience.")), 1)


@dataclass(slots=True)
class Readings:
    """The raw values of one source in consecutive rows, as a custom `Source` receives them.

    The fusion creates these. The methods convert the values, and give errors or warnings that name the source and row.

    Attributes
    ----------
    name : hashable
        The source's name.
    values : ndarray of shape (rows,) or (rows, fields)
        The values as the user gave them, with NaN or None where missing. They must not be modified.
    fields : tuple or None
        The names of the columns, if they have any.
    ledger : Ledger
        Collects the warnings of the current call.
    start : int
        The position of the first row in the whole input.
    dtypes : callable or None
        Returns the types that the fields had in the user's data frame, if they came from one.
    """

    name: Hashable
    values: Array
    fields: tuple[Any, ...] | None
    ledger: Ledger
    start: int = 0
    dtypes: Callable[[], list[Any]] | None = None

    def refuse(self, problem: str) -> NoReturn:
        """Raise a ValueError that names the source.

        Parameters
        ----------
        problem : str
            The rest of the message, after the source's name, such as "has no columns."
        """
        raise ValueError(f"{self.ledger.noun} {show(self.name)} {problem}")

    def reject(self, bad: Booleans, mend: str) -> None:
        """Raise a ValueError that names the first bad value and its row, if there is one.

        Parameters
        ----------
        bad : bool ndarray of shape (rows,) or (rows, fields)
            Marks the invalid rows or values.
        mend : str
            A sentence that tells the user how to correct the input.
        """
        if np.count_nonzero(bad):
            where = np.unravel_index(bad.argmax(), bad.shape)
            value = self.values[where[: self.values.ndim]]
            shown = f"[{listing(value)}]" if isinstance(value, np.ndarray) else show(value)
            self.refuse(f"has {shown} in row {self.ledger.row(self.start + int(where[0]))}. {mend}")

    def note(self, rows: Booleans, problem: str, values: list[Any] | None = None) -> None:
        """Warn about some rows, once at the end of the call and with their total count.

        Parameters
        ----------
        rows : bool ndarray of shape (rows,)
            Marks the rows. If none is marked, there is no warning.
        problem : str
            The rest of the warning, after the source's name. It may hold the placeholders `{rows}` and `{values}`.
        values : list, optional
            The offending values, which fill `{values}`.
        """
        self.ledger.note(self.name, problem, rows, self.start, values)

    def set_aside(self, rows: Booleans, problem: str = _UNFAMILIAR, values: list[Any] | None = None) -> Booleans:
        """Flag some rows as out of distribution, in the result's `unfamiliar` and in a warning.

        The source must still report those rows as missing.

        Parameters
        ----------
        rows : bool ndarray of shape (rows,)
            Marks the rows.
        problem : str, optional
            The warning, as in `note`. The default says that the readings count as missing.
        values : list, optional
            The offending values, as in `note`.

        Returns
        -------
        bool ndarray of shape (rows,)
            `rows`, unchanged.
        """
        if np.count_nonzero(rows):
            self.ledger.unfamiliar.append((self.name, self.start + np.flatnonzero(rows)))
            self.note(rows, problem, values)
        return rows

    def is_sparse(self) -> bool:
        """Check whether the values are the rows of a sparse matrix.

        Returns
        -------
        bool
            True if each entry of `values` is a sparse matrix with one row.
        """
        is_column = self.values.dtype == object and self.values.size == len(self.values)
        return is_column and any(map(issparse, self.values.ravel()[self.present()][:1]))

    def hashes(self) -> Array:
        """Hash each row, so that repeated readings can be found.

        Returns
        -------
        uint64 ndarray of shape (rows,)
            Equal rows have equal hashes.
        """
        values = self.values
        if self.is_sparse():
            matrix, values = vstack(values.ravel()[self.present()]), np.zeros(len(values))
            values[self.present()] = matrix @ np.cos(np.arange(matrix.shape[1]))
        frame = pd.DataFrame(values.astype(float) if values.dtype.kind in "fiub" else values.astype(str))
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    def present(self) -> Booleans:
        """Mark the rows that have a reading.

        Returns
        -------
        bool ndarray of shape (rows,)
            True where at least one field is not missing.
        """
        given = self.values == self.values if self.values.dtype.kind == "f" else ~pd.isna(self.values)
        return given if given.ndim == 1 else given.any(axis=1)

    def incomplete(self) -> Booleans:
        """Mark the rows of a numeric source that are partly missing.

        Returns
        -------
        bool ndarray of shape (rows,)
            True where some fields are missing, but not all.
        """
        missing = np.isnan(self.numbers())
        return np.asarray(missing.any(axis=1) & ~missing.all(axis=1))

    def single(self) -> Array:
        """Return the values of a source that has one column. More columns raise a ValueError.

        Returns
        -------
        ndarray of shape (rows,)
            The values, in their original type.
        """
        if self.values.ndim == 1:
            return self.values
        if self.values.shape[1] != 1:
            self.refuse(
                f"has {self.values.shape[1]} columns, but its kind takes one value a row. "
                "Give one column, or declare it as Features() or Scores()."
            )
        return self.values[:, 0]

    def numbers(self) -> Floats:
        """Convert the values to floats. A value that is not a number raises a ValueError.

        Returns
        -------
        float64 ndarray of shape (rows, fields)
            The values, with NaN where missing.
        """
        values = self.values[:, None] if self.values.ndim == 1 else self.values
        if values.dtype.kind in "fiub":
            return values.astype(np.float64, copy=False)
        missing = pd.isna(values)
        flat = pd.to_numeric(np.where(missing, np.nan, values.astype(object)).ravel(), errors="coerce")
        numbers = np.asarray(flat, dtype=np.float64).reshape(values.shape)
        self.reject(np.isnan(numbers) & ~missing, "A number was expected: correct it, or write NaN if it is missing.")
        return numbers
