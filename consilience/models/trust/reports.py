"""What sources report, and the one form into which all kinds are brought. Any array API library can hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.compiling import Kernels
from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers
from consilience.core.records import stored

KERNELS = Kernels("consilience.models.trust.kernels")
#: With at least this many classes, loops along the classes are long enough to be fast.
MANY_CLASSES = 32


@stored(values="rows")
@dataclass(frozen=True)
class States:
    """A position in the source's `states_` for each row, or -1. A table says what each means for the class."""

    values: Any

    @property
    def present(self) -> Any:
        return self.values >= 0

    def likelihoods(self, table: Any) -> Any:
        """Look each state up in a (states, columns) table. Missing rows may get anything."""
        return self.looked_up(table).mT

    def looked_up(self, table: Any) -> Any:
        """The same, as (columns, rows)."""
        if isinstance(self.values, np.ndarray):
            return table.T.take(self.values, axis=1, mode="clip")
        xp = array_namespace(self.values)
        return xp.take(table.mT, xp.maximum(self.values, xp.zeros_like(self.values)), axis=1)

    def without(self, rows: Booleans) -> "States":
        return States(np.where(rows, MISSING, self.values))

    def counts(self, labels: Integers, weights: Floats, shape: tuple[int, ...]) -> Floats:
        """Weigh the labelled rows in each (class, state) cell."""
        rows = self.present & (labels >= 0)
        cells = labels[rows] * shape[1] + self.values[rows]
        return np.bincount(cells, weights[rows], shape[0] * shape[1]).reshape(shape).astype(float)


@stored(values="rows scored")
@dataclass(frozen=True)
class Likelihoods:
    """A classifier's (rows, classes) likelihoods, on any scale, with a row of NaN where it is missing."""

    values: Any

    @property
    def present(self) -> Any:
        return ~array_namespace(self.values).isnan(self.values[:, 0])

    def likelihoods(self, table: Any) -> Any:
        """A classifier of another node has a (states, classes) table, and one of the class has None."""
        return self.values if table is None else self.values @ table

    def without(self, rows: Booleans) -> "Likelihoods":
        return Likelihoods(np.where(rows[:, None], np.nan, self.values))


Report = States | Likelihoods


def report_of(values: Array) -> Report:
    """Give a type to what a `Source` returned."""
    return States(values) if values.ndim == 1 else Likelihoods(values)


@dataclass(frozen=True, kw_only=True)
class Reports:
    """The reports of all sources on some rows.

    Attributes
    ----------
    probabilities : (sources, rows, classes) array
        Each source's posterior by itself, under the classes' shares in training. Those shares, where it is missing.
    present : (sources, rows) boolean array
    labels, weights, folds : (rows,) arrays
        For training rows only.
    numbers : mapping from a source's position to its (rows, fields) readings
        Only of numeric sources, and only where a term may need them.
    """

    by_source: tuple[Report, ...]
    probabilities: Any
    present: Any
    labels: Any = None
    weights: Any = None
    folds: Any = None
    numbers: Mapping[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, reports: Sequence[Report], tables: Sequence[Any], class_shares: Any) -> Self:
        xp = array_namespace(class_shares)
        present = xp.stack([report.present for report in reports])
        parts = [report.likelihoods(table) for report, table in zip(reports, tables, strict=True)]
        if (classes := class_shares.shape[0]) < MANY_CLASSES:
            # The rows are laid next to each other in memory, so that NumPy's inner loops are long.
            flat = xp.concat([xp.reshape(part.mT, (-1,)) for part in parts])
            likelihoods = xp.reshape(flat, (len(parts), classes, -1)).mT
        elif isinstance(present, np.ndarray) and (kernels := KERNELS.for_work(present.size * classes)):
            probabilities = np.array(parts, dtype=float, order="C")
            kernels.normalise(probabilities, present, class_shares)
            return cls(by_source=tuple(reports), probabilities=probabilities, present=present)
        else:
            likelihoods = xp.stack(parts)
        joint = xp.where(present[..., None], likelihoods, 1.0) * class_shares
        total = xp.sum(joint, axis=-1, keepdims=True)
        probabilities = xp.where(total > 0, joint / xp.where(total > 0, total, 1.0), class_shares)
        return cls(by_source=tuple(reports), probabilities=probabilities, present=present)

    def take(self, rows: Array) -> Self:
        return replace(
            self,
            by_source=tuple(replace(report, values=report.values[rows]) for report in self.by_source),
            probabilities=self.probabilities[:, rows],
            present=self.present[:, rows],
            labels=None if self.labels is None else self.labels[rows],
            weights=None if self.weights is None else self.weights[rows],
            folds=None if self.folds is None else self.folds[rows],
            numbers={at: values[rows] for at, values in self.numbers.items()},
        )

    def labelled(self) -> Self:
        return self.take(self.labels >= 0)

    def from_donors(self, donors: Integers) -> Self:
        """Have each source give its report on the row that the (sources, rows) `donors` name, or none for -1."""
        by_source = zip(self.by_source, donors, strict=True)
        return replace(
            self,
            by_source=tuple(replace(report, values=report.values[rows]) for report, rows in by_source),
            probabilities=of_donors(self.probabilities, donors),
            present=np.take_along_axis(self.present, donors, axis=1) & (donors >= 0),
            numbers={at: values[donors[at]] for at, values in self.numbers.items()},
        )


def of_donors(values: Floats, donors: Integers) -> Floats:
    """Take each source's (rows, classes) values from its own `donors`."""
    return np.stack([own.T.take(rows, axis=1) for own, rows in zip(values, donors, strict=True)]).mT
