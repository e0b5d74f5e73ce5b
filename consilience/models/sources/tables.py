"""The table of a source that reports states: how likely each state is under each class."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.core.records import stored
from consilience.models.constants import NOTABLE_SHARE, RARE_SHARE, STRONG_EVIDENCE
from consilience.models.sources.levels import graded_pattern, smooth_levels

# The weights, in rows, that the data may give to a table's prior.
_STRENGTHS = 2.0 ** np.arange(-1, 14)


@stored(votes="states <classes", borrowed="classes states", covers="classes states")
@dataclass(frozen=True)
class TablePrior:
    """What is assumed of a table before counting.

    Attributes
    ----------
    votes : (states,) integer array
        The class that each state names, or -1.
    pseudo_count : float or None
        Added to every cell. If None, the counts decide how far each class's row is drawn towards a common pattern.
    smoothing : float
        The chance that a reported state is really any of the others.
    ordered : bool
        Whether the states are levels of one quantity, so that neighbours are likely to be alike.
    fine, graded_levels, silent
        As in `Source`.
    borrowed : (classes, states) array, optional
        The pseudo-counts that a voter has from the other voters, if it was learned from their agreement.
    covers : (classes, states) boolean array, optional
        The classes under each state, if some states name coarser classes.
    nu : float
        The exponent that their agreement suggests, with all of them present.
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
        """Return how often each class gives each state."""
        if self.graded_levels:
            levels = self.graded_levels
            votes = self.votes[:: self.graded_levels]
            covers = None if self.covers is None else self.covers[:, ::levels]
            by_answer = TablePrior(votes, None, covers=covers).table(
                counts.reshape(len(counts), -1, levels).sum(axis=2)
            )
            pattern = graded_pattern(counts, by_answer, self.votes, levels)
            return smooth_levels(counts, [(pattern, 0)], levels, levels - 1)
        if self.fine and counts.shape[1] > 1:
            patterns = [(np.ones_like(counts), 0), (_bells(counts), 2 * counts.any(axis=1).sum() - 2)]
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
        patterns = [self._pattern(counts), *([_bells(counts)] if self.ordered else [])]
        evidence = np.array([_evidence(counts, pattern) for pattern in patterns])
        # A bell has a centre and a width to fit for each class.
        evidence[1:] -= 2 * counts.any(axis=1).sum() - 2
        pattern, strength = np.unravel_index(evidence.argmax(), evidence.shape)
        return _STRENGTHS[strength] * patterns[pattern]

    def _with_unseen_votes(self, counts: Floats, unseen: Booleans) -> Floats:
        """A vote for a class that was never voted for is as rare as one row, and as reliable as the other votes."""
        names = self.votes[unseen] == np.arange(len(counts))[:, None]
        shares = _pooled(counts.T)[:, None]
        skill = self._skill(counts)
        covers = None if self.covers is None else self.covers[:, ~unseen]
        table = np.empty_like(counts)
        table[:, ~unseen] = replace(self, votes=self.votes[~unseen], covers=covers).table(counts[:, ~unseen])
        table[:, unseen] = (skill * names / shares + 1 - skill) / (counts.sum() + 1) / unseen.sum()
        return table / table.sum(axis=1, keepdims=True)

    def _pattern(self, counts: Floats) -> Floats:
        """A voter that knows the class with some chance and else guesses; for other sources, pure guessing."""
        right = self._is_right(len(counts)) * _pooled(counts)
        totals = right.sum(axis=1, keepdims=True)
        known = self._skill(counts) * (totals > 0)
        return known * (right / np.where(totals > 0, totals, 1)) + (1 - known) * _pooled(counts)

    def _is_right(self, classes: int) -> Booleans:
        return self.votes == np.arange(classes)[:, None] if self.covers is None else self.covers

    def _skill(self, counts: Floats) -> float:
        """Return how much of the way from guessing to always being right the votes go: Cohen's kappa, smoothed."""
        names = self._is_right(len(counts))
        chance = counts.sum(axis=1) @ names @ _pooled(counts)
        return float(np.clip((counts[names].sum() - chance + 1) / (counts.sum() - chance + 2), 0, 1))


def _pooled(counts: Floats) -> Floats:
    return (counts.sum(axis=0) + 1 / counts.shape[1]) / (counts.sum() + 1)


def _bells(counts: Floats) -> Floats:
    """Give each class a bell over the normal scores of the levels. The pooled shares are its prior and its tails."""
    pooled = _pooled(counts)
    scores = ndtri(pooled.cumsum() - pooled / 2)
    shares = counts + pooled
    shares = np.vstack([shares / shares.sum(axis=1, keepdims=True), pooled])
    squares = (scores - (shares @ scores)[:, None]) ** 2
    logs = -squares / (2 * (shares * squares).sum(axis=1, keepdims=True) + 0.01)
    bells = softmax(logs[:-1] - logs[-1] + np.log(pooled), axis=1)
    return (1 - RARE_SHARE) * bells + RARE_SHARE * pooled


def _evidence(counts: Floats, pattern: Floats) -> Floats:
    """Return the log probability of the counts under each strength of a Dirichlet prior round `pattern`."""
    classes, states = np.nonzero(counts)
    prior = _STRENGTHS[:, None] * pattern[classes, states]
    totals = counts.sum(axis=1)
    evidence = (gammaln(prior + counts[classes, states]) - gammaln(prior)).sum(axis=1)
    evidence -= (gammaln(_STRENGTHS[:, None] + totals) - gammaln(_STRENGTHS[:, None])).sum(axis=1)
    # A few rows cannot choose, so lean towards one row a state.
    return evidence - np.log(_STRENGTHS / counts.shape[1]) ** 2 / 18


def likeliest_prior(counts: Floats, pattern: Floats) -> Floats:
    """Return the pseudo-counts, in proportion to a `pattern`, under which the `counts` are likeliest."""
    flat, patterns = (table.reshape(-1, table.shape[-1]) for table in (counts, np.maximum(pattern, 1e-12)))
    return _STRENGTHS[_evidence(flat, patterns).argmax()] * pattern


def frequencies(counts: Floats, pseudo_counts: Floats) -> Floats:
    """Normalise each class's counts. With a flat prior, a class that has none gets the pooled ones."""
    if np.ptp(pseudo_counts) == 0:
        counts = np.where(counts.any(axis=1, keepdims=True), counts, counts.sum(axis=0) if counts.any() else 1.0)
    table = counts + pseudo_counts
    return table / table.sum(axis=1, keepdims=True)


def with_faults(table: Floats, fault_rate: float, class_shares: Floats) -> Floats:
    """With probability `fault_rate`, the report is that of a random row, whose class is drawn from `class_shares`."""
    return (1 - fault_rate) * table + fault_rate * (class_shares @ table)


def unlikely_cells(table: Floats, class_shares: Floats, rows: float) -> Booleans:
    """Mark the (class, state) pairs that are rarest, compared with how often an unrelated report would make them.

    The rarest are so partly by luck, so any that a count of `rows` cannot tell from them are marked too.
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
    """Return the share of reports that must be unrelated to the class, if those alone fill the unlikely `cells`.

    Counts cannot tell a fault from ordinary noise, so this is an upper bound. `table` may have leading axes.

    >>> voter, class_shares = np.array([[0.9, 0.1], [0.1, 0.9]]), np.array([0.5, 0.5])
    >>> float(fault_share(voter, class_shares, unlikely_cells(voter, class_shares, rows=100)).round(6))
    0.2
    """
    weights = class_shares[:, None] * cells
    return np.minimum((weights * table).sum(axis=(-2, -1)) / ((class_shares @ table) @ weights.sum(axis=0)), 1)
