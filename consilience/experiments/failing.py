"""Simulate missing and wrong sources in the test rows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from consilience.experiments.folds import Inputs, replaced
from consilience.models.data.inputs import all_readings, read_sources

CONDITIONS = ["sound", "one missing", "one wrong"]
MISSING, WRONG = "missing", "wrong"

#: A function that corrupts the test rows, in whichever form a model takes them.
Corruption = Callable[[Inputs], Inputs]


class Failures:
    """One random draw of failures, shared by all models: the order in which each row's sources fail, and how.

    Only a source that is present can fail. A wrong source repeats its own reading from another row, its donor.
    """

    def __init__(self, X: Inputs, rng: np.random.Generator) -> None:
        # Sorting the names makes the draw independent of the order of the table's columns.
        names = sorted(X)
        present = np.array([own.present() for own in all_readings(read_sources(X), names).values()])
        turns = np.argsort(np.argsort(rng.random(present.shape) + ~present, axis=0), axis=0)
        self._turns = dict(zip(names, np.where(present, turns, len(names)), strict=True))
        self._donors = {name: np.arange(present.shape[1]) for name in names}
        for donors, reported in zip(self._donors.values(), present, strict=True):
            donors[reported] = rng.permutation(donors[reported])

    def corrupt(self, X: Inputs, how: str, count: int) -> Inputs:
        """Make `count` sources in each row MISSING or WRONG."""
        failed = {name: turns < count for name, turns in self._turns.items()}
        others = None if how == MISSING else {name: np.asarray(X[name])[self._donors[name]] for name in X}
        return replaced(X, failed, others)

    def conditions(self) -> list[Corruption]:
        """Return the corruption that produces each of the CONDITIONS."""
        return [dict, partial(self.corrupt, how=MISSING, count=1), partial(self.corrupt, how=WRONG, count=1)]
