"""The raters' answers, as sparse (item, rater, answer) triples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.crowds.constants import REPETITION_PAIRS, RULE_LUCK, USUAL_REPETITION


@dataclass(frozen=True, kw_only=True, eq=False)
class Answers:
    """Answers as parallel arrays of positions. No array here has the size items × raters.

    Attributes
    ----------
    item, rater, answer : (answers,) integer arrays
        `answer` is the position of the class that was given.
    items, raters, classes : int
        The number of each. Some may have no answer.
    repetition : float
        The correlation between one rater's repeated answers to an item.
    """

    item: Integers
    rater: Integers
    answer: Integers
    items: int
    raters: int
    classes: int
    repetition: float = USUAL_REPETITION

    @cached_property
    def visit(self) -> Integers:
        """The id of each answer's (item, rater) pair."""
        keys = self.item.astype(np.int64) * self.raters + self.rater
        # Repeats are rare, and ruling them out by a sort is several times as fast as factorising the keys.
        return np.arange(len(keys)) if np.diff(np.sort(keys)).all() else pd.factorize(keys)[0]

    @cached_property
    def times(self) -> Integers:
        """How often each answer's rater answered its item."""
        return np.bincount(self.visit)[self.visit]

    @cached_property
    def weight(self) -> Floats:
        """The weight of each answer: 1, or less if the rater answered the item more than once."""
        return 1 / (1 + self.repetition * (self.times - 1))

    @cached_property
    def _cells(self) -> tuple[Integers, Integers]:
        cell, cells = pd.factorize(self.rater.astype(np.int64) * self.classes + self.answer, sort=True)
        return cells, cell

    @property
    def cells(self) -> Integers:
        """The distinct (rater, answer) pairs that occur, as sorted values of `rater * classes + answer`."""
        return self._cells[0]

    @property
    def cell(self) -> Integers:
        """The position of each answer among the `cells`."""
        return self._cells[1]

    @cached_property
    def by_cell(self) -> csr_array:
        """The (items, cells) weights of the answers."""
        order = np.argsort(self.item, kind="stable")
        ends = np.bincount(self.item, minlength=self.items).cumsum()
        return csr_array((self.weight[order], self.cell[order], np.append(0, ends)), (self.items, len(self.cells)))

    @cached_property
    def votes(self) -> Floats:
        """The (items, classes) weight of the answers that name each class."""
        flat = np.bincount(self.item * self.classes + self.answer, self.weight, self.items * self.classes)
        return flat.reshape(self.items, self.classes).astype(float, copy=False)

    @cached_property
    def totals(self) -> Floats:
        """The total weight of each item's answers."""
        return np.bincount(self.item, self.weight, self.items).astype(float, copy=False)

    def take(self, kept: Booleans) -> Self:
        """Keep only some answers. The items and the raters keep their numbers."""
        return replace(self, item=self.item[kept], rater=self.rater[kept], answer=self.answer[kept])

    def without_repeats(self) -> Self:
        """Keep only each rater's first answer to an item."""
        if self.times.max(initial=1) == 1:
            return self
        return self.take(~pd.Series(self.visit).duplicated().to_numpy())

    def given(self, weights: Floats) -> Floats:
        """Count each rater's answers, with the given sample weight for each item."""
        return np.bincount(self.rater, weights[self.item], self.raters).astype(float)

    def majority(self) -> Floats:
        """Return the (items, classes) majority vote. Tied classes get equal probabilities."""
        votes = self.votes.T.round(9).copy()
        leaders = votes == votes.max(axis=0)
        return (leaders / leaders.sum(axis=0)).T

    def company(self) -> tuple[Floats, Floats]:
        """For each answer, count the other raters' answers to its item: those that agree with it, and all of them."""
        agreeing = _count_equal(self.item * self.classes + self.answer) - _count_equal(
            self.visit * self.classes + self.answer
        )
        return agreeing, _count_equal(self.item) - self.times

    def seen_repetition(self) -> float:
        """Estimate `repetition`, from how much more often raters agree with themselves than with each other."""
        own_pairs = (self.times - 1).sum() / 2
        if not own_pairs:
            return USUAL_REPETITION
        agreeing, others = self.company()
        own = (_count_equal(self.visit * self.classes + self.answer) - 1).sum() / 2 / own_pairs
        between = (agreeing.sum() + 1) / (others.sum() + 2)
        seen = max(0.0, (own - between) / (1 - between))
        return float((own_pairs * seen + REPETITION_PAIRS * USUAL_REPETITION) / (own_pairs + REPETITION_PAIRS))


def find_rules(cells: Integers, given: Floats, shape: tuple[int, int], items: float, *, singly: bool) -> Booleans:
    """Mark the labelling rules: raters who give one class or abstain, so that the evidence is whether they fire.

    `given` counts the answers in each of the `cells`, and `shape` is (raters, classes). An ordinary rater may also give
    only one class, by chance or from laziness, so a rater is an evident rule only if chance cannot explain it. If
    evident rules give more answers than the raters who use several classes, every single-class rater is a rule.
    Otherwise only the evident ones are, and only if `singly` allows rules among ordinary raters.
    """
    raters, classes = shape
    rater, answer = np.divmod(cells, classes)
    named = np.zeros(raters, dtype=int)
    named[rater] = answer
    totals = np.bincount(rater, given, raters)
    single = (np.bincount(rater, minlength=raters) == 1) & (totals < items)
    shares = (np.bincount(answer, given, classes) + 1) / (given.sum() + classes)
    evident = single & (shares[named] ** totals < RULE_LUCK)
    return single if totals[evident].sum() > totals[~single].sum() else evident & singly


def _count_equal(keys: Integers) -> Floats:
    """For each entry, count the entries that have the same key."""
    group = pd.factorize(keys)[0]
    return np.bincount(group)[group].astype(float)
