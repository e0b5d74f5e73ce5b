"""Choose the bin edges of a measurement. A value's bin is the number of edges strictly below it."""

from itertools import count, pairwise
from typing import Final

import numpy as np
from scipy.special import xlogy

from consilience.core.numerics import Floats, Integers

#: The number of bins is the square root of the number of labelled rows, clipped to these bounds.
LEVELS: Final = 10, 64

# The search for supervised cuts holds at most this many counts in memory.
_MOST_CELLS = 2_000_000
_SINGLE_ROUNDING = 2 * float(np.finfo(np.float32).eps)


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

    low = 0.0 if values[0] >= 0 else bound(1 - cap / 100, slice(None))
    high = bound(cap / 100, slice(None))
    if low == high:
        start, stop = np.searchsorted(values, high), np.searchsorted(values, high, side="right")
        low = bound(1 - cap / 100, slice(start)) if start > 0 else low
        high = bound(cap / 100, slice(stop, None)) if stop < len(values) else high
    return np.unique(low + (high - low) * np.arange(1, levels) / levels) if high > low else np.empty(0)


def quantile_edges(values: Floats, weights: Floats, levels: int) -> Floats:
    """Return the edges of bins that hold about equally many of the sorted `values`.

    A value that is frequent enough to fill a bin, such as the 0 of a detector that rarely fires, gets its own bin. The
    other values then share the remaining bins, up to the square root of their number.
    """
    distinct, starts = np.unique(values, return_index=True)
    totals = np.add.reduceat(weights, starts)
    frequent = totals >= totals.sum() / levels
    edges = distinct[:-1][frequent[:-1] | frequent[1:]]
    rest = ~np.isin(values, distinct[frequent])
    if rest.any():
        left = levels - len(edges)
        if frequent.any():
            left = min(left, int(np.sqrt(np.maximum(weights[rest], 1).sum())))
        edges = np.append(edges, percentiles(values[rest], weights[rest], np.arange(1, left) / max(left, 1)))
    return _midway_edges(values, edges)


def _midway_edges(values: Floats, edges: Floats) -> Floats:
    """Move each edge midway between its neighbouring values, where rounding cannot move either across it."""
    above = np.unique(np.searchsorted(values, edges[edges < values[-1]], side="right"))
    low, high = values[above - 1] / 2, values[above] / 2
    # A new reading may be exactly the midpoint, so the edge is nudged to keep it on one side in single precision too.
    return low + high + np.minimum(_SINGLE_ROUNDING * np.abs(low + high), (high - low) / 2)


def fitted_edges(values: Floats, labels: Integers, weights: Floats) -> Floats:
    """Return quantile edges for a mixture of the rows and their class-balanced version, plus supervised cuts."""
    totals = np.bincount(labels, weights)
    levels = int(np.clip(np.sqrt(len(labels)), *LEVELS))
    # The boost is capped, because a class with few rows cannot fill bins of its own.
    boosts = totals.sum() / np.count_nonzero(totals) / np.maximum(totals, levels * weights.mean())
    edges = quantile_edges(values, weights * (1 + boosts[labels]), levels)
    return _midway_edges(values, np.append(_cuts(values, labels, weights, levels // 4), edges))


def _cuts(values: Floats, labels: Integers, weights: Floats, most: int) -> list[float]:
    """Split sorted values while the information gain exceeds its description length (Fayyad and Irani 1993)."""
    classes = labels.max() + 1
    distinct = np.cumsum(np.append(0, np.diff(values) > 0))
    cells = distinct // (1 + distinct[-1] * classes // _MOST_CELLS)
    counts = np.bincount(cells * classes + labels, weights / weights.mean(), (cells[-1] + 1) * classes)
    below = np.vstack([np.zeros(classes), counts.reshape(-1, classes).cumsum(axis=0)])

    def nats(seen: Floats) -> Floats:
        seen = np.maximum(seen, 0)
        return xlogy(seen.sum(axis=-1), seen.sum(axis=-1)) - xlogy(seen, seen).sum(axis=-1)

    cuts = list[float]()
    parts = [(0, len(below) - 1)]
    while parts and len(cuts) < most:
        start, stop = parts.pop(0)
        inner = below[start + 1 : stop]
        whole = below[stop] - below[start]
        gains = nats(whole) - nats(inner - below[start]) - nats(below[stop] - inner)
        if len(gains) and gains.max() > np.log(len(gains)) + np.count_nonzero(whole) * np.log(3):
            cut = start + 1 + int(gains.argmax())
            row = np.searchsorted(cells, cut)
            cuts.append(values[row - 1])
            parts += [(start, cut), (cut, stop)]
    return cuts


def intervals(edges: Floats) -> list[str]:
    """Name each bin by its interval, with enough digits to distinguish the edges."""
    digits = next(digits for digits in count(4) if len({f"{edge:.{digits}g}" for edge in edges}) == len(edges))
    return [f"({low:.{digits}g}, {high:.{digits}g}]" for low, high in pairwise([-np.inf, *edges, np.inf])]
