"""Choose the edges between the levels of a measurement. A value's level is the number of edges strictly below it."""

import numpy as np

from consilience.core.numerics import Floats


def percentiles(values: Floats, weights: Floats, shares: Floats | float) -> Floats:
    """Interpolate linearly between sorted `values`, as NumPy does if each is repeated by its weight."""
    # A sum that falls a rounding error short of a whole rank would pick the next value.
    ends = np.cumsum(weights / min(weights.mean(), 1)).round(6)
    ranks = np.asarray(shares) * (ends[-1] - 1)
    below = np.floor(ranks)
    low, high = (values[np.searchsorted(ends[:-1], rank, side="right")] for rank in (below, below + 1))
    return low + (ranks - below) * (high - low)


def uniform_edges(values: Floats, weights: Floats, levels: int, cap: float) -> Floats:
    """Cut the range from 0 to the `cap`-th percentile into equal steps, after Buonanno et al. (2021).

    If that percentile is 0, as for a detector that rarely fires, it is taken among the positive values.
    If there are negative values, the range starts at the mirror percentile instead of 0.

    >>> uniform_edges(np.array([0.0, 1.0, 2.0]), np.ones(3), levels=4, cap=100)
    array([0.5, 1. , 1.5])
    """

    def bound(share: float, among: slice) -> float:
        return float(percentiles(values[among], weights[among], share))

    low, high = 0.0 if values[0] >= 0 else bound(1 - cap / 100, slice(None)), bound(cap / 100, slice(None))
    if low == high:
        start, stop = np.searchsorted(values, high), np.searchsorted(values, high, side="right")
        low = bound(1 - cap / 100, slice(start)) if start > 0 else low
        high = bound(cap / 100, slice(stop, None)) if stop < len(values) else high
    return np.unique(low + (high - low) * np.arange(1, levels) / levels) if high > low else np.empty(0)


def quantile_edges(values: Floats, weights: Floats, levels: int) -> Floats:
    """Make levels that hold about equally many of the sorted `values`.

    A value that fills a level by itself, such as the 0 of a detector that rarely fires, gets one to itself.
    The other values then share the other levels, but no more levels than the square root of their number.
    """
    distinct, starts = np.unique(values, return_index=True)
    totals = np.add.reduceat(weights, starts)
    frequent = totals >= totals.sum() / levels
    edges = (distinct[:-1] / 2 + distinct[1:] / 2)[frequent[:-1] | frequent[1:]]
    rest = ~np.isin(values, distinct[frequent])
    if rest.any():
        count = levels - len(edges)
        if frequent.any():
            count = min(count, int(np.sqrt(np.maximum(weights[rest], 1).sum())))
        edges = np.append(edges, percentiles(values[rest], weights[rest], np.arange(1, count) / max(count, 1)))
    # Of several edges in the same gap between values, one is enough.
    edges = np.sort(edges[edges < values[-1]])
    return edges[np.unique(np.searchsorted(values, edges, side="right"), return_index=True)[1]]
