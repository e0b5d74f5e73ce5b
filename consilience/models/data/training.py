"""What is known of the training rows, and how they are held out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS
from consilience.models.data.hierarchy import Hierarchy

FOLDS: Final = 5


@dataclass(frozen=True, kw_only=True)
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
    weighted : bool
        Whether the user gave the weights. Otherwise they differ only where copies of a row were merged.
    steady : bool
        Whether the fusion calibrates and smooths. If not, as in naive Bayes, a source keeps to its plainest form.
    class_shares : (K,) array
        The share of each class. None is 0.
    hierarchy : Hierarchy or None
        The coarser classes, if there are any, which a source may name too.
    """

    classes: Array
    labels: Integers
    weights: Floats
    groups: Integers | None = None
    weighted: bool = False
    steady: bool = True
    seed: int = 0
    class_shares: Floats
    hierarchy: Hierarchy | None = None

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


def shares_of(counts: Floats, *, shrink: bool) -> Floats:
    """Turn class counts into shares, none of which is 0.

    Every classifier's report is divided by these shares, which multiplies their noise. With `shrink`, a small sample's
    shares are drawn towards equal ones by as much of their spread as chance would explain (James and Stein).
    """
    total = counts.sum()
    classes = len(counts)
    ample = AMPLE_ROWS * len(counts)
    if total == 0:
        return np.full(classes, 1 / classes)
    # A class that a source names but no label shows counts as one row, so that it stays possible.
    shares = np.where(counts > 0, counts, min(1, counts[counts > 0].min()))
    shares /= shares.sum()
    if shrink and total < ample:
        spread = ((counts / total - 1 / classes) ** 2).sum()
        chance = (1 - 1 / classes) / total
        pull = chance / max(spread, chance) * min(1, 2 - 2 * total / ample)
        shares += pull * (1 / classes - shares)
    return shares
