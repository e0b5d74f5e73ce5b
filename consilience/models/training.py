"""The labels, weights and groups of the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.arguments import per_row
from consilience.core.batch import Batch, as_array
from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import listing

FOLDS = 5
# A class that a source names but no label shows counts as this many rows, so that it stays possible.
UNSEEN_CLASS_ROWS = 0.5
# With this many rows a class, the classes' shares are taken as they are.
AMPLE_ROWS = 20


@dataclass(frozen=True)
class Training:
    """What is known of the rows that a source is fitted on.

    Attributes
    ----------
    classes : (K,) array
    labels : (rows,) integer array
        The position of each row's class in `classes`, or -1 if it has no label.
    weights : (rows,) array
        How many rows each one counts as.
    groups : (rows,) integer array or None
        Rows of one group always share a fold.
    mix : (K,) array
        The share of each class. None is 0.
    """

    classes: Array
    labels: Integers
    weights: Floats
    groups: Integers | None
    seed: int
    mix: Floats

    @cached_property
    def labelled(self) -> Booleans:
        return (self.labels >= 0) & (self.weights > 0)

    def fold_numbers(self, rows: Integers) -> Integers:
        """Give each of the `rows` a fold, by group or else evenly within each class."""
        if self.groups is None:
            # Unlike StratifiedKFold, dealing the rows out works however few a class has.
            shuffled = np.random.default_rng(self.seed).permutation(len(rows))
            return np.argsort(shuffled[np.argsort(self.labels[rows][shuffled], kind="stable")]) % FOLDS
        _, group, sizes = np.unique(self.groups[rows], return_inverse=True, return_counts=True)
        loads, fold_of = np.zeros(FOLDS), np.empty(len(sizes), dtype=int)
        for largest in np.argsort(-sizes, kind="stable"):
            fold_of[largest] = loads.argmin()
            loads[fold_of[largest]] += sizes[largest]
        return fold_of[group]

    def folds(self, usable: Booleans) -> Iterator[tuple[Integers, Integers]]:
        """Split the `usable` rows into (training, held-out) pairs."""
        rows = np.flatnonzero(usable)
        fold = self.fold_numbers(rows)
        for number in np.unique(fold):
            yield rows[fold != number], rows[fold == number]


def mix_of(counts: Floats, *, steady: bool) -> Floats:
    """Turn class counts into shares, none of which is 0.

    Every classifier's report is divided by these shares, which multiplies their noise. If `steady`, a small sample's
    shares are drawn towards equal ones by as much of their spread as chance would explain (James and Stein).
    """
    total, classes = counts.sum(), len(counts)
    if total == 0:
        return np.full(classes, 1 / classes)
    shares = np.where(counts > 0, counts, min(UNSEEN_CLASS_ROWS, counts[counts > 0].min()))
    shares /= shares.sum()
    if steady and total < AMPLE_ROWS * classes:
        spread, chance = ((counts / total - 1 / classes) ** 2).sum(), (1 - 1 / classes) / total
        pull = chance / max(spread, chance) * min(1, 2 - 2 * total / (AMPLE_ROWS * classes))
        shares += pull * (1 / classes - shares)
    return shares


def read_labels(y: Any, batch: Batch) -> Readings:
    """Line up the labels, in which None or NaN marks a row that has none."""
    if batch.rows == 0:
        raise ValueError("X has 0 rows. Give at least one.")
    return per_row(pd.Series(None, batch.index, object) if y is None else y, "y", batch, complete=False)


def given_classes(classes: Any) -> Readings:
    return Readings("classes", as_array(list(classes), "classes"), None, Ledger("Argument", None))


def read_groups(groups: Any, batch: Batch) -> Integers | None:
    if groups is None:
        return None
    readings = per_row(groups, "groups", batch)
    readings.reject(~readings.present(), "Give every row a group; a row on its own can have a new one.")
    codes, distinct = pd.factorize(readings.values)
    if len(distinct) < 2:
        readings.refuse("holds one group only, so no group can be held out. Leave it out, or give finer groups.")
    return codes


def read_classes(y: Readings) -> Array:
    """Return the classes that the labels show, sorted, in the labels' own type."""
    given = y.values[y.present()]
    distinct = pd.unique(given)
    if all(isinstance(value, Real) for value in distinct) and given.dtype.kind in "fO":
        numbers = y.numbers()[:, 0]
        y.reject(
            y.present() & ~(np.isfinite(numbers) & (numbers == np.round(numbers))),
            "Unknown label type: continuous. A fusion needs classes; bin the target, for example with pandas.cut.",
        )
        distinct = np.array(distinct.tolist())
    try:
        return np.sort(distinct if distinct.dtype.kind in "fiub" else distinct.astype(given.dtype))
    except TypeError:
        y.refuse(f"mixes labels of different types ({listing(distinct)}). Make them all strings or all integers.")


def encode_labels(y: Readings, classes: Array) -> Integers:
    labels = pd.Index(classes, dtype=object).get_indexer(y.values.astype(object))
    y.reject((labels == MISSING) & y.present(), f"The classes are {listing(classes)}. Use one of those.")
    return labels
