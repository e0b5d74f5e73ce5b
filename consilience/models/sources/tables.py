"""Estimate the conditional probability table of a source that reports states: P(state | class)."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.core.records import stored
from consilience.models.constants import NOTABLE_SHARE, RARE_SHARE, STRONG_EVIDENCE
from consilience.models.sources.levels import graded_pattern, smooth_levels

# The candidate strengths of a table's Dirichlet prior, in pseudo-counts per class.
_STRENGTHS = 2.0 ** np.arange(-1, 14)


@stored(votes="states <classes", borrowed="classes states", covers="classes states")
@dataclass(frozen=True)
class TablePrior:
    """The prior of a source's conditional probability table.

    Attributes
    ----------
    votes : integer ndarray of shape (states,)
        The class that each state names, or -1.
    pseudo_count : float or None
        Added to every cell. If None, each class's row is shrunk towards a common pattern, by empirical Bayes.
    smoothing, ordered, fine, graded_levels, silent
        As in `Source`.
    borrowed : ndarray of shape (classes, states), optional
        A voter's pseudo-counts, if they were learned from its agreement with the other voters.
    nu : float
        The exponent that this agreement suggests when all the voters are present.
    covers : boolean ndarray of shape (classes, states), optional
        The classes under each state, if some states name coarser classes.
    """

    votes: Integers
    pseudo_count: float | None
    smoothing: float = 0.0
    ordered: bool = False
    fine: bool = False
    graded_levels: int = 0
    silent: bool = False
    borrowed: Floats | None = None
    nu: float = 1.0
    covers: Booleans | None = None

    def table(self, counts: Floats) -> Floats:
        """Return the (classes, states) probabilities that the prior and the `counts` give."""
        if self.graded_levels:
            levels = self.graded_levels
            covers = None if self.covers is None else self.covers[:, ::levels]
            answer_counts = counts.reshape(len(counts), -1, levels).sum(axis=2)
            by_answer = TablePrior(self.votes[::levels], None, covers=covers).table(answer_counts)
            pattern = graded_pattern(counts, by_answer, self.votes, levels)
            return smooth_levels(counts, [(pattern, 0)], levels, levels - 1)
        if self.fine and counts.shape[1] > 1:
            patterns = [(np.ones_like(counts), 0), (_gaussian_pattern(counts), 2 * counts.any(axis=1).sum() - 2)]
            return smooth_levels(counts, patterns, counts.shape[1], counts.shape[1])
        unseen = (self.votes >= 0) & ~counts.any(axis=0)
        if unseen.any() and counts.any() and self.pseudo_count is None and self.borrowed is None:
            return self._with_unseen_votes(counts, unseen)
        return frequencies(counts, self.pseudo_counts(counts))

    def pseudo_counts(self, counts: Floats) -> Floats:
        """Return the parameters of the Dirichlet prior of each row of `counts`."""
        if self.borrowed is not None:
            return self.borrowed
        if self.pseudo_count is not None:
            return np.full(counts.shape, float(self.pseudo_count))
        patterns = [self._voter_pattern(counts), *([_gaussian_pattern(counts)] if self.ordered else [])]
        evidence = np.array([_evidence(counts, pattern) for pattern in patterns])
        # The Gaussian pattern is penalised for the mean and variance that it fits to each class.
        evidence[1:] -= 2 * counts.any(axis=1).sum() - 2
        pattern, strength = np.unravel_index(evidence.argmax(), evidence.shape)
        return _STRENGTHS[strength] * patterns[pattern]

    def _with_unseen_votes(self, counts: Floats, unseen: Booleans) -> Floats:
        """Give votes that were never seen the total frequency of one row, and the reliability of the other votes."""
        names = self.votes[unseen] == np.arange(len(counts))[:, None]
        shares = _pooled(counts.T)[:, None]
        kappa = self._kappa(counts)
        covers = None if self.covers is None else self.covers[:, ~unseen]
        table = np.empty_like(counts)
        table[:, ~unseen] = replace(self, votes=self.votes[~unseen], covers=covers).table(counts[:, ~unseen])
        table[:, unseen] = (kappa * names / shares + 1 - kappa) / (counts.sum() + 1) / unseen.sum()
        return table / table.sum(axis=1, keepdims=True)

    def _voter_pattern(self, counts: Floats) -> Floats:
        """Return the table of a voter who is right with probability kappa, and else guesses at the pooled rates."""
        right = self._is_right(len(counts)) * _pooled(counts)
        totals = right.sum(axis=1, keepdims=True)
        known = self._kappa(counts) * (totals > 0)
        return known * (right / np.where(totals > 0, totals, 1)) + (1 - known) * _pooled(counts)

    def _is_right(self, classes: int) -> Booleans:
        return self.votes == np.arange(classes)[:, None] if self.covers is None else self.covers

    def _kappa(self, counts: Floats) -> float:
        """Return a smoothed Cohen's kappa between votes and labels: 0 for guessing, and 1 for always being right."""
        names = self._is_right(len(counts))
        chance = counts.sum(axis=1) @ names @ _pooled(counts)
        return float(np.clip((counts[names].sum() - chance + 1) / (counts.sum() - chance + 2), 0, 1))


def _pooled(counts: Floats) -> Floats:
    """Return the smoothed distribution of the states over all classes together."""
    return (counts.sum(axis=0) + 1 / counts.shape[1]) / (counts.sum() + 1)


def _gaussian_pattern(counts: Floats) -> Floats:
    """Fit a Gaussian per class to the bins' normal scores. The pooled distribution gives its prior and its tails."""
    pooled = _pooled(counts)
    scores = ndtri(pooled.cumsum() - pooled / 2)
    shares = counts + pooled
    shares = np.vstack([shares / shares.sum(axis=1, keepdims=True), pooled])
    squares = (scores - (shares @ scores)[:, None]) ** 2
    logs = -squares / (2 * (shares * squares).sum(axis=1, keepdims=True) + 0.01)
    gaussians = softmax(logs[:-1] - logs[-1] + np.log(pooled), axis=1)
    return (1 - RARE_SHARE) * gaussians + RARE_SHARE * pooled


def _evidence(counts: Floats, pattern: Floats) -> Floats:
    """Return the penalised log marginal likelihood of the counts, for each strength of a prior with mean `pattern`."""
    classes, states = np.nonzero(counts)
    prior = _STRENGTHS[:, None] * pattern[classes, states]
    totals = counts.sum(axis=1)
    evidence = (gammaln(prior + counts[classes, states]) - gammaln(prior)).sum(axis=1)
    evidence -= (gammaln(_STRENGTHS[:, None] + totals) - gammaln(_STRENGTHS[:, None])).sum(axis=1)
    # A log-normal prior on the strength, centred on one pseudo-count per state, decides when there are few rows.
    return evidence - np.log(_STRENGTHS / counts.shape[1]) ** 2 / 18


def likeliest_prior(counts: Floats, pattern: Floats) -> Floats:
    """Return the pseudo-counts, proportional to `pattern`, that maximise the marginal likelihood of the `counts`."""
    flat, patterns = (table.reshape(-1, table.shape[-1]) for table in (counts, np.maximum(pattern, 1e-12)))
    return _STRENGTHS[_evidence(flat, patterns).argmax()] * pattern


def frequencies(counts: Floats, pseudo_counts: Floats) -> Floats:
    """Normalise each class's counts. Under a flat prior, a class without rows gets the pooled counts."""
    if np.ptp(pseudo_counts) == 0:
        counts = np.where(counts.any(axis=1, keepdims=True), counts, counts.sum(axis=0) if counts.any() else 1.0)
    table = counts + pseudo_counts
    return table / table.sum(axis=1, keepdims=True)


def with_faults(table: Floats, fault_rate: float, class_shares: Floats) -> Floats:
    """Mix in faults: with probability `fault_rate`, the report is that of a class drawn from `class_shares`."""
    return (1 - fault_rate) * table + fault_rate * (class_shares @ table)


def unlikely_cells(table: Floats, class_shares: Floats, rows: float) -> Booleans:
    """Mark the (class, state) pairs that are rarest relative to a report that is independent of the class.

    The lowest ratios are low partly by chance, so any that are not significantly higher in a sample of `rows` are
    marked too.
    """
    unrelated = np.outer(class_shares, class_shares @ table)
    ratios = np.divide(class_shares[:, None] * table, unrelated, out=np.ones_like(table), where=unrelated > 0)
    order = np.argsort(ratios, axis=None)
    last = order[np.searchsorted(np.cumsum(unrelated.ravel()[order]), NOTABLE_SHARE * unrelated.sum())]
    rarest = cells = ratios <= ratios.ravel()[last] * (1 + 1e-9)
    for _ in range(3):
        share = fault_share(table, class_shares, cells)
        alike = (ratios - share) * np.sqrt(rows * unrelated) <= STRONG_EVIDENCE * np.sqrt(share)
        cells = rarest | (alike & (ratios < 1))
    return cells


def fault_share(table: Floats, class_shares: Floats, cells: Booleans) -> Floats:
    """Return the fault rate that would explain all reports in the unlikely `cells`.

    Counts cannot distinguish a fault from ordinary noise, so this is an upper bound. `table` may have leading axes.

    >>> voter, class_shares = np.array([[0.9, 0.1], [0.1, 0.9]]), np.array([0.5, 0.5])
    >>> float(fault_share(voter, class_shares, unlikely_cells(voter, class_shares, rows=100)).round(6))
    0.2
    """
    weights = class_shares[:, None] * cells
    return np.minimum((weights * table).sum(axis=(-2, -1)) / ((class_shares @ table) @ weights.sum(axis=0)), 1)
