"""The table of a source that reports states: how likely each state is under each class."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from consilience.core.numerics import Array, Booleans, Floats, Integers

# The weights, in rows, that the data may give to a table's prior.
_STRENGTHS = 2.0 ** np.arange(-1, 14)
# A class's bell starts from this many rows of the pooled shares, and keeps this share of them, so that it has tails.
_BELL_ROWS, _BELL_FLOOR = 1.0, 0.01
# A fault rate is read from the least likely cells that would hold this share of unrelated reports.
_UNLIKELY_SHARE = 0.1
# Cells within this many standard errors of their rate count among them.
_SAME_RATE = 2.5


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
    """

    votes: Integers
    pseudo_count: float | None
    smoothing: float = 0.0
    ordered: bool = False

    def pseudo_counts(self, counts: Floats) -> Floats:
        """Return the parameters of the Dirichlet prior of each row of `counts`."""
        if self.pseudo_count is not None:
            return np.full(counts.shape, float(self.pseudo_count))
        patterns = [self._pattern(counts), *([_bells(counts)] if self.ordered else [])]
        evidence = np.array([_evidence(counts, pattern) for pattern in patterns])
        # A bell has a centre and a width to fit for each class.
        evidence[1:] -= 2 * counts.any(axis=1).sum() - 2
        pattern, strength = np.unravel_index(evidence.argmax(), evidence.shape)
        return _STRENGTHS[strength] * patterns[pattern]

    def _pattern(self, counts: Floats) -> Floats:
        """A voter that knows the class with some chance and else guesses; for other sources, pure guessing."""
        total = counts.sum()
        pooled = _pooled(counts)
        names = self.votes == np.arange(len(counts))[:, None]
        chance = counts.sum(axis=1) @ names @ pooled
        skill = np.clip((counts[names].sum() - chance + 1) / (total - chance + 2), 0, 1)
        known = skill * names.any(axis=1, keepdims=True)
        return known * names + (1 - known) * pooled


def _pooled(counts: Floats) -> Floats:
    return (counts.sum(axis=0) + 1 / counts.shape[1]) / (counts.sum() + 1)


def _bells(counts: Floats) -> Floats:
    """Give each class a bell over the normal scores of the levels. One with few rows stays near the pooled shares."""
    pooled = _pooled(counts)
    scores = ndtri(pooled.cumsum() - pooled / 2)
    shares = counts + _BELL_ROWS * pooled
    shares = np.vstack([shares / shares.sum(axis=1, keepdims=True), pooled])
    squares = (scores - (shares @ scores)[:, None]) ** 2
    logs = -squares / (2 * (shares * squares).sum(axis=1, keepdims=True) + 0.01)
    return (1 - _BELL_FLOOR) * softmax(logs[:-1] - logs[-1] + np.log(pooled), axis=1) + _BELL_FLOOR * pooled


def _evidence(counts: Floats, pattern: Floats) -> Floats:
    """Return the log probability of the counts under each strength of a Dirichlet prior round `pattern`."""
    classes, states = np.nonzero(counts)
    prior, totals = _STRENGTHS[:, None] * pattern[classes, states], counts.sum(axis=1)
    evidence = (gammaln(prior + counts[classes, states]) - gammaln(prior)).sum(axis=1)
    evidence -= (gammaln(_STRENGTHS[:, None] + totals) - gammaln(_STRENGTHS[:, None])).sum(axis=1)
    # A few rows cannot choose, so lean towards one row a state.
    return evidence - np.log(_STRENGTHS / counts.shape[1]) ** 2 / 18


def is_present(reports: Array) -> Booleans:
    return reports >= 0 if reports.ndim == 1 else ~np.isnan(reports[:, 0])


def count(codes: Integers, labels: Integers, weights: Floats, shape: tuple[int, ...]) -> Floats:
    """Weigh the labelled rows in each (class, state) cell."""
    rows = (codes >= 0) & (labels >= 0)
    cells = labels[rows] * shape[1] + codes[rows]
    return np.bincount(cells, weights[rows], shape[0] * shape[1]).reshape(shape).astype(float)


def frequencies(counts: Floats, pseudo_counts: Floats) -> Floats:
    """Normalise each class's counts. With a flat prior, a class that has none gets the pooled ones."""
    if np.ptp(pseudo_counts) == 0:
        counts = np.where(counts.any(axis=1, keepdims=True), counts, counts.sum(axis=0) if counts.any() else 1.0)
    table = counts + pseudo_counts
    return table / table.sum(axis=1, keepdims=True)


def with_faults(table: Floats, fault_rate: float, mix: Floats) -> Floats:
    """With probability `fault_rate`, the report is that of a random row, whose class is drawn from `mix`."""
    return (1 - fault_rate) * table + fault_rate * (mix @ table)


def unlikely_cells(table: Floats, mix: Floats, rows: float) -> Booleans:
    """Mark the (class, state) pairs that are rarest, compared with how often an unrelated report would make them.

    The rarest are so partly by luck, so any that a count of `rows` cannot tell from them are marked too.
    """
    unrelated = np.outer(mix, mix @ table)
    ratios = np.divide(mix[:, None] * table, unrelated, out=np.ones_like(table), where=unrelated > 0)
    order = np.argsort(ratios, axis=None)
    last = order[np.searchsorted(np.cumsum(unrelated.ravel()[order]), _UNLIKELY_SHARE)]
    rarest = cells = ratios <= ratios.ravel()[last] * (1 + 1e-9)
    for _ in range(3):
        share = fault_share(table, mix, cells)
        cells = rarest | ((ratios - share) * np.sqrt(rows * unrelated) <= _SAME_RATE * np.sqrt(share)) & (ratios < 1)
    return cells


def fault_share(table: Floats, mix: Floats, cells: Booleans) -> Floats:
    """Return the share of reports that must be unrelated to the class, if those alone fill the unlikely `cells`.

    Counts cannot tell a fault from ordinary noise, so this is an upper bound. `table` may have leading axes.

    >>> voter, mix = np.array([[0.9, 0.1], [0.1, 0.9]]), np.array([0.5, 0.5])
    >>> float(fault_share(voter, mix, unlikely_cells(voter, mix, rows=100)).round(6))
    0.2
    """
    weights = mix[:, None] * cells
    return np.minimum((weights * table).sum(axis=(-2, -1)) / ((mix @ table) @ weights.sum(axis=0)), 1)
