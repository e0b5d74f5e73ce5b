"""The raters' confusion matrices, under a hierarchical prior that shrinks each rater towards the typical one.

The row of a matrix for one true class has two parts: the hit rate, and the distribution of errors over other classes.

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
    """The confusion counts of a set of raters, stored only for the (rater, answer) pairs that occur.

    Attributes
    ----------
    typical_hits : (classes,) array
    typical_errors : (classes, answers) array
        The hit rates and error distributions of the typical rater, which also serve for a new one.
    odds : (raters,) array
        Each rater's odds of being right, divided by the typical odds.
    right, wrong : (raters, classes) arrays
        The number of right and wrong answers to items of each true class.
    cells : (cells,) integer array
        Each `rater * classes + answer` that was given, in order.
    counts : (cells, classes) array
        The counts of those answers by true class. For a labelling rule, its probability of firing in each class.
    rules : (raters,) boolean array
        Which raters are labelling rules, as `find_rules` defines them.
    caution : float
        A factor on the strength of every prior. It is above 1 if the raters do not differ significantly.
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
        unverified: float = 0,
        caution: float = 1.0,
    ) -> Self:
        """Estimate the matrices from the `counts` of some `cells`, on items whose classes have the `class_counts`.

        `unverified` is the fraction of the counts that labelling rules gave on items without a label.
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
        # Each rater's counts are damped, so that one who answers thousands of items does not define the typical rater.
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
        counts[is_rule] = _firing(counts[is_rule], names[is_rule], class_counts, unverified)
        return replace(panel, counts=counts)

    def likelihoods(self, rater: Integers, answer: Integers, without: Floats | float = 0.0) -> Floats:
        """Return the (answers, classes) probability of each answer under each true class. A new rater is -1.

        For leave-one-out probabilities, `without` is what each answer itself added to the counts.
        """
        classes = len(self.typical_hits)
        at = np.searchsorted(self.cells, rater * classes + answer).clip(max=len(self.cells) - 1)
        given = (self.cells[at] == rater * classes + answer)[:, None]
        # A rule that gives another class than its own is treated as a new rater.
        known = ((rater >= 0) & ~self.rules[rater])[:, None]
        names = answer[:, None] == np.arange(classes)
        counts = self.counts.take(at, axis=0) * given
        right = (self.right.take(rater, axis=0) - without * names) * known
        wrong = (self.wrong.take(rater, axis=0) - without * ~names) * known
        centre = self.typical_hits * np.where(known, self.odds[rater, None], 1)
        centre /= centre + 1 - self.typical_hits
        likeness = self.caution * LIKENESS
        hits = (right + likeness * centre) / (right + wrong + likeness)
        pseudo_count = self.caution * ERRORS_A_CLASS * (classes - 1)
        errors = (counts - without * given + pseudo_count * self.typical_errors.T.take(answer, axis=0)) / (
            wrong + pseudo_count
        )
        return np.where(given & ~known, counts, np.where(names, hits, (1 - hits) * errors))

    def tables(self) -> Floats:
        """Return the dense (raters, classes, answers) matrices. A rule's rows sum to its probability of firing."""
        raters, classes = self.right.shape
        rater, answer = np.divmod(np.arange(raters * classes), classes)
        possible = ~self.rules[rater] | np.isin(rater * classes + answer, self.cells)
        return (self.likelihoods(rater, answer) * possible[:, None]).reshape(raters, classes, classes).swapaxes(1, 2)


def prevalence_of(class_counts: Floats) -> Floats:
    """Return the class distribution, with add-one smoothing."""
    return (class_counts + 1) / (class_counts + 1).sum()


def sums_by(groups: Integers, values: Floats, size: int) -> Floats:
    """Add up the rows of `values` in each group."""
    return np.array([np.bincount(groups, column, size) for column in values.T], dtype=float).T


def _typical(counts: Floats, caution: float) -> tuple[Floats, Floats]:
    """Return the typical rater: pooled counts, shrunk towards the overall hit rate and towards uniform errors."""
    right = np.diag(counts)
    errors = (counts + ERRORS_A_CLASS) * (1 - np.eye(len(counts)))
    overall = (right.sum() + USUAL_HITS[0]) / (counts.sum() + sum(USUAL_HITS))
    strength = caution * len(counts)
    hits = (right + strength * overall) / (counts.sum(axis=1) + strength)
    return hits, errors / errors.sum(axis=1, keepdims=True)


def _firing(counts: Floats, names: Booleans, class_counts: Floats, unverified: float) -> Floats:
    """Return the (rules, classes) probability that each labelling rule fires.

    Rules seldom fire on the same item, so their agreement says little about any one of them. Each is therefore shrunk
    towards the precision of all rules. With no labels at all, the prior is worth as many firings as an average rule
    has.
    """
    fired = counts.sum(axis=1, keepdims=True)
    others = prevalence_of(class_counts) * ~names
    precision = (counts[names].sum() + USUAL_HITS[0]) / (fired.sum() + sum(USUAL_HITS))
    common = np.where(names, precision, (1 - precision) * others / others.sum(axis=1, keepdims=True))
    pseudo_count = SKILL_ANSWERS + unverified * fired.mean()
    shares = (counts + pseudo_count * common) / (fired + pseudo_count)
    return np.minimum(shares * (fired + 1) / (class_counts + 1), 1)
