"""Every rater's table of answers by true class, under a prior that they share.

A row of a table has two parts: the hit rate, and how the errors fall among the other classes.

    hit rate = (right + LIKENESS * centre) / (right + wrong + LIKENESS)
    errors   = normalise(counts of each wrong answer + ERRORS_A_CLASS * (classes - 1) * typical errors)

The centre is the typical hit rate for that class, with its odds multiplied by the rater's skill over all classes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.core.records import stored
from consilience.models.crowds.constants import ERRORS_A_CLASS, LIKENESS, SKILL_ANSWERS, USUAL_HITS


@stored(
    typical_hits="classes",
    typical_errors="classes classes",
    odds="raters",
    right="raters classes",
    wrong="raters classes",
    cells="cells",
    counts="cells classes",
    rules="raters",
)
@dataclass(frozen=True, kw_only=True, eq=False)
class Panel:
    """The counts, held only for the answers that each rater has given, so that their size follows the answers.

    Attributes
    ----------
    typical_hits : (classes,) array
    typical_errors : (classes, answers) array
        These two describe a rater of whom nothing is known.
    odds : (raters,) array
        Each rater's odds of being right, over the typical odds.
    right, wrong : (raters, classes) arrays
        The answers to items of each true class.
    cells : (cells,) integer array
        Each `rater * classes + answer` that was given, in order.
    counts : (cells, classes) array
        The true classes of those answers. For one of the `rules`, its chance of firing in each class.
    rules : (raters,) boolean array
    caution : float
        Multiplies the strength of every prior, where the raters are not seen to differ.
    """

    typical_hits: Floats
    typical_errors: Floats
    odds: Floats
    right: Floats
    wrong: Floats
    cells: Integers
    counts: Floats
    rules: Booleans
    caution: float = 1.0

    @classmethod
    def counted(
        cls,
        cells: Integers,
        counts: Floats,
        rules: Booleans,
        class_counts: Floats,
        doubt: float = 0,
        caution: float = 1.0,
    ) -> Self:
        """Learn from the `counts` of some `cells`, on items that have the `class_counts`.

        `doubt` is the share of the counts that rests on nothing but the rules' own votes.
        """
        raters = len(rules)
        classes = counts.shape[1]
        rater, answer = np.divmod(cells, classes)
        names = answer[:, None] == np.arange(classes)
        is_rule = rules[rater]
        right = np.zeros((raters, classes))
        wrong = sums_by(rater, counts * ~names, raters)
        right.flat[cells] = counts[names]
        answered = right + wrong
        # A rater who answers thousands of items is still one rater, and must not define the typical one.
        damped = counts * ~is_rule[:, None] / (1 + answered.take(rater, axis=0) / (caution * LIKENESS))
        hits, errors = _typical(sums_by(answer, damped, classes).T, caution)
        strength = caution * SKILL_ANSWERS
        usual = strength * prevalence_of(class_counts) @ hits
        more_right = (right.sum(axis=1) + usual) / (answered @ hits + usual)
        more_wrong = (wrong.sum(axis=1) + strength - usual) / (answered @ (1 - hits) + strength - usual)
        panel = cls(
            typical_hits=hits,
            typical_errors=errors,
            odds=more_right / more_wrong,
            right=right,
            wrong=wrong,
            cells=cells,
            counts=counts,
            rules=rules,
            caution=caution,
        )
        if not is_rule.any():
            return panel
        counts = counts.copy()
        counts[is_rule] = _firing(counts[is_rule], names[is_rule], class_counts, doubt)
        return replace(panel, counts=counts)

    def likelihoods(self, rater: Integers, answer: Integers, without: Floats | float = 0.0) -> Floats:
        """Return the (answers, classes) chance of each answer under each true class. A new rater is -1.

        `without` is what each answer itself added to the counts, if that is to be left out.
        """
        classes = len(self.typical_hits)
        at = np.searchsorted(self.cells, rater * classes + answer).clip(max=len(self.cells) - 1)
        given = (self.cells[at] == rater * classes + answer)[:, None]
        # A rule that names another class is no longer the rater that was counted, and passes for a new one.
        known = ((rater >= 0) & ~self.rules[rater])[:, None]
        names = answer[:, None] == np.arange(classes)
        counts = self.counts.take(at, axis=0) * given
        right = (self.right.take(rater, axis=0) - without * names) * known
        wrong = (self.wrong.take(rater, axis=0) - without * ~names) * known
        centre = self.typical_hits * np.where(known, self.odds[rater, None], 1)
        centre /= centre + 1 - self.typical_hits
        likeness = self.caution * LIKENESS
        hits = (right + likeness * centre) / (right + wrong + likeness)
        borrowed = self.caution * ERRORS_A_CLASS * (classes - 1)
        errors = (counts - without * given + borrowed * self.typical_errors.T.take(answer, axis=0)) / (wrong + borrowed)
        return np.where(given & ~known, counts, np.where(names, hits, (1 - hits) * errors))

    def tables(self) -> Floats:
        """Write out the (raters, classes, answers) tables. What a rule's row lacks of 1 is its silence."""
        raters, classes = self.right.shape
        rater, answer = np.divmod(np.arange(raters * classes), classes)
        possible = ~self.rules[rater] | np.isin(rater * classes + answer, self.cells)
        return (self.likelihoods(rater, answer) * possible[:, None]).reshape(raters, classes, classes).swapaxes(1, 2)


def prevalence_of(class_counts: Floats) -> Floats:
    return (class_counts + 1) / (class_counts + 1).sum()


def sums_by(groups: Integers, values: Floats, size: int) -> Floats:
    """Add up the rows of `values` in each group."""
    return np.array([np.bincount(groups, column, size) for column in values.T], dtype=float).T


def _typical(counts: Floats, caution: float) -> tuple[Floats, Floats]:
    """Draw each class's pooled counts towards the hit rate of all classes, and towards even errors."""
    right = np.diag(counts)
    errors = (counts + ERRORS_A_CLASS) * (1 - np.eye(len(counts)))
    overall = (right.sum() + USUAL_HITS[0]) / (counts.sum() + sum(USUAL_HITS))
    strength = caution * len(counts)
    hits = (right + strength * overall) / (counts.sum(axis=1) + strength)
    return hits, errors / errors.sum(axis=1, keepdims=True)


def _firing(counts: Floats, names: Booleans, class_counts: Floats, doubt: float) -> Floats:
    """Return the (rules, classes) chance that each rule fires.

    Rules overlap little, so their agreement says little about any one of them. Each is therefore drawn towards the
    precision of all: by as many firings as a rule has on average, where all the evidence is in `doubt`.
    """
    fired = counts.sum(axis=1, keepdims=True)
    others = prevalence_of(class_counts) * ~names
    precision = (counts[names].sum() + USUAL_HITS[0]) / (fired.sum() + sum(USUAL_HITS))
    common = np.where(names, precision, (1 - precision) * others / others.sum(axis=1, keepdims=True))
    borrowed = SKILL_ANSWERS + doubt * fired.mean()
    shares = (counts + borrowed * common) / (fired + borrowed)
    return np.minimum(shares * (fired + 1) / (class_counts + 1), 1)
