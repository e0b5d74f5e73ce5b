"""The two kinds of report, and the common form into which both are converted. Any array API library can hold them."""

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
    """For each row, a position in the source's `states_`, or -1 if it is missing."""

    values: Any

    @property
    def present(self) -> Any:
        return self.values >= 0

    def likelihoods(self, table: Any) -> Any:
        """Look each state up in a (states, columns) table. The result is arbitrary in missing rows."""
        return self.looked_up(table).mT

    def looked_up(self, table: Any) -> Any:
        """Like `likelihoods`, but return (columns, rows)."""
        if isinstance(self.values, np.ndarray):
            return table.T.take(self.values, axis=1, mode="clip")
        xp = array_namespace(self.values)
        return xp.take(table.mT, xp.maximum(self.values, xp.zeros_like(self.values)), axis=1)

    def without(self, rows: Booleans) -> "States":
        return States(np.where(rows, MISSING, self.values))

    def counts(self, labels: Integers, weights: Floats, shape: tuple[int, ...]) -> Floats:
        """Return the total weight of the labelled rows in each (class, state) cell."""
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
        """Map the values to the classes by a (states, classes) `table`. None means that they are over the classes."""
        return self.values if table is None else self.values @ table

    def without(self, rows: Booleans) -> "Likelihoods":
        return Likelihoods(np.where(rows[:, None], np.nan, self.values))


Report = States | Likelihoods


def report_of(values: Array) -> Report:
    """Wrap the array that a `Source` returned in the matching type of report."""
    return States(values) if values.ndim == 1 else Likelihoods(values)


@dataclass(frozen=True, kw_only=True)
class Reports:
    """The reports of all sources on some rows.

    Attributes
    ----------
    probabilities : (sources, rows, classes) array
        Each source's own posterior, with the training class distribution as prior. It is that prior where missing.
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
        """Compute each source's own posterior from its report and its table."""
        xp = array_namespace(class_shares)
        present = xp.stack([report.present for report in reports])
        parts = [report.likelihoods(table) for report, table in zip(reports, tables, strict=True)]
        if (classes := class_shares.shape[0]) < MANY_CLASSES:
            # Make the rows contiguous in memory, so that NumPy's inner loops are long.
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
        """Resample each source's reports. `donors` is (sources, rows): the row to copy from, or -1 for missing."""
        by_source = zip(self.by_source, donors, strict=True)
        return replace(
            self,
            by_source=tuple(replace(report, values=report.values[rows]) for report, rows in by_source),
            probabilities=of_donors(self.probabilities, donors),
            present=np.take_along_axis(self.present, donors, axis=1) & (donors >= 0),
            numbers={at: values[donors[at]] for at, values in self.numbers.items()},
        )


def of_donors(values: Floats, donors: Integers) -> Floats:
    """Resample (sources, rows, classes) values, each source by its own row of `donors`."""
    return np.stack([own.T.take(rows, axis=1) for own, rows in zip(values, donors, strict=True)]).mT
