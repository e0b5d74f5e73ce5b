"""The labels, weights and groups of the training rows, and their cross-validation folds."""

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
    """The labels, weights and groups of the rows on which a source is fitted. A fusion passes it to `Source.fit`.

    Attributes
    ----------
    classes : ndarray of shape (classes,)
        The class labels.
    labels : integer ndarray of shape (rows,)
        The position of each row's class in `classes`, or -1 if it has no label.
    weights : ndarray of shape (rows,)
        The number of rows that each row counts as.
    groups : integer ndarray of shape (rows,) or None, default None
        Rows of one group are always in the same fold.
    weighted : bool, default False
        Whether the user gave unequal weights. Otherwise they differ only where duplicate rows were merged.
    steady : bool, default True
        The fusion's `calibrate`. If it is false, as in naive Bayes, a source should use its simplest form.
    seed : int, default 0
        The seed for the folds, and for any randomness in the source.
    class_shares : ndarray of shape (classes,)
        The class distribution. No entry is 0.
    hierarchy : Hierarchy or None, default None
        The coarser classes, which a source may also name.

    Examples
    --------
    >>> classes, labels = np.array(["elm", "oak"]), np.array([0, 1, -1])
    >>> training = Training(classes=classes, labels=labels, weights=np.ones(3), class_shares=np.ones(2) / 2)
    >>> training.labelled.tolist()
    [True, True, False]
    >>> [(train.tolist(), held_out.tolist()) for train, held_out in training.folds(training.labelled)]
    [([1], [0]), ([0], [1])]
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
        """A mask of the rows that have a label and a positive weight."""
        return (self.labels >= 0) & (self.weights > 0)

    def fold_numbers(self, rows: Integers) -> Integers:
        """Assign rows to five folds: by group if there are groups, and otherwise stratified by class.

        Parameters
        ----------
        rows : integer ndarray of shape (n,)
            The positions of the rows.

        Returns
        -------
        integer ndarray of shape (n,)
            The fold of each, from 0 to 4.
        """
        if self.groups is None:
            # Unlike StratifiedKFold, round-robin assignment works however few rows a class has.
            shuffled = np.random.default_rng(self.seed).permutation(len(rows))
            return np.argsort(shuffled[np.argsort(self.labels[rows][shuffled], kind="stable")]) % FOLDS
        _, group, sizes = np.unique(self.groups[rows], return_inverse=True, return_counts=True)
        loads, fold_of = np.zeros(FOLDS), np.empty(len(sizes), dtype=int)
        for largest in np.argsort(-sizes, kind="stable"):
            fold_of[largest] = loads.argmin()
            loads[fold_of[largest]] += sizes[largest]
        return fold_of[group]

    def folds(self, usable: Booleans) -> Iterator[tuple[Integers, Integers]]:
        """Split rows for cross-validation, into the folds of `fold_numbers`.

        Parameters
        ----------
        usable : boolean ndarray of shape (rows,)
            The rows to split, usually those that are labelled and have a reading.

        Yields
        ------
        train, held_out : integer ndarray
            The positions of the rows outside and inside each non-empty fold.
        """
        rows = np.flatnonzero(usable)
        fold = self.fold_numbers(rows)
        for number in np.unique(fold):
            yield rows[fold != number], rows[fold == number]


def shares_of(counts: Floats, *, shrink: bool) -> Floats:
    """Convert class counts to a class distribution with no zeros.

    Every classifier's report is divided by this distribution, so its sampling noise enters once per source. With
    `shrink`, a small sample's distribution is shrunk towards the uniform one by the fraction of its spread that chance
    would explain (James and Stein).
    """
    total = counts.sum()
    classes = len(counts)
    ample = AMPLE_ROWS * classes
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
