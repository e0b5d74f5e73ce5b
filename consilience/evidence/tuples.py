"""Combine batches of masses by a rule that visits every tuple of one focal set from each source, in NumPy.

The tuples of a row make a grid with one axis for each source. With the sets written as vectors of zeros and ones, the
sizes of all intersections are one matrix product, and so is what the classes receive from them. The rows are the
grid's last axis, since NumPy is several times as slow when its innermost loop is over a source's few sets.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Array, Floats, Integers
from consilience.evidence.bitsets import Bitsets, members_of
from consilience.evidence.options import Rule

# A result has up to three channels for each class.
PIGNISTIC, PLAUSIBILITY, BELIEF = range(3)
# How the mass of a conflicting tuple is divided among its sets, or DROPPED if it is discarded.
BY_MASS, PAIRWISE, PER_SOURCE, BY_DISTINCT_SET, DROPPED = range(5)
NO_DELTA, MIN_DELTA, JACCARD_DELTA = range(3)
# Rows are processed in blocks, sized so that the largest array has about this many values.
_BLOCK_VALUES = 2**17


class TupleRule(NamedTuple):
    """A `Rule` encoded as numbers, so that it can be passed to a kernel."""

    claims: int
    alpha: float
    delta: int


def encoded(rule: Rule) -> TupleRule:
    claims = {"pcr5": BY_DISTINCT_SET, "dempster": DROPPED, "conjunctive": DROPPED}.get(rule.name, BY_MASS)
    delta = {None: NO_DELTA, "min": MIN_DELTA, "jaccard": JACCARD_DELTA}[rule.delta]
    if isinstance(rule.alpha, str):
        return TupleRule(PAIRWISE if rule.alpha == "pairwise" else PER_SOURCE, 0.0, delta)
    return TupleRule(claims, float(rule.alpha), delta)


def shares(sizes: Floats, channels: int) -> Floats:
    """Return the fraction of a set's mass that each of its classes receives, with the channels on the first axis."""
    pignistic = 1 / np.maximum(sizes, 1)
    return pignistic[None] if channels == 1 else np.array([pignistic, np.ones_like(sizes), sizes == 1][:channels])


def grids(set_counts: Integers) -> Iterator[tuple[Integers, Integers, int]]:
    """Group the rows that have the same number of sources present, and so can share a grid.

    `set_counts` has the shape (rows, sources). For each group, yield its rows, the indices of the present sources in
    every row of the batch, and its largest number of sets. Rows with no source are skipped.
    """
    present = set_counts > 0
    active, counts = np.argsort(~present, axis=1, kind="stable"), present.sum(axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        rows = np.flatnonzero(counts == count)
        yield rows, active[:, :count].copy(), int(set_counts[rows].max())


def combine_tuples(packed: Bitsets, rule: TupleRule, out: Floats) -> None:
    """Write the unnormalised (rows, channels, classes) result."""
    classes = out.shape[2]
    out[~packed.counts.any(axis=1)] = 0
    for alike, active, k in grids(packed.counts):
        block = max(1, _BLOCK_VALUES // (k ** (active.shape[1] - 1) * max(k, classes)))
        for start in range(0, len(alike), block):
            rows = alike[start : start + block]
            chosen = rows, active[rows].T, slice(k)
            members = members_of(packed.sets[chosen], classes).astype(float)
            out[rows] = _combine(members, packed.masses[chosen], rule, out.shape[1]).swapaxes(0, 1)


def _combine(members: Floats, masses: Floats, rule: TupleRule, channels: int) -> Floats:
    """Combine (sources, rows, sets, classes) `members` and their `masses` into (channels, rows, classes) values."""
    sources, sizes = len(members), members.sum(axis=3)
    on_axes = [_on_axes(masses[source], sources, source) for source in range(sources)]
    product, common = reduce(np.multiply, on_axes), _Intersections(members)
    to_common = product * (common.sizes > 0)
    if rule.claims == DROPPED:
        return common.spread(to_common * shares(common.sizes, channels))

    # A class is outside a union if it is in the intersection of the complements.
    outside = _Intersections(1 - members)
    unions, conflict = members.shape[3] - outside.sizes, product - to_common
    alpha, claims = _claims(members, on_axes, rule)
    to_union = conflict * (1 - alpha)
    if rule.delta != NO_DELTA:
        smallest = reduce(np.minimum, [_on_axes(sizes[source], sources, source) for source in range(sources)])
        moved = to_common * (1 - common.sizes / np.maximum(smallest if rule.delta == MIN_DELTA else unions, 1))
        to_common, to_union = to_common - moved, to_union + moved
    fused = common.spread(to_common * shares(common.sizes, channels))
    united = to_union * shares(unions, channels)
    fused += np.maximum(united.reshape(channels, -1, fused.shape[1]).sum(axis=1)[..., None] - outside.spread(united), 0)

    total = reduce(np.add, claims)
    per_claim = conflict * alpha / np.where(total > 0, total, 1)
    for source, claim in enumerate(claims):
        returned = (per_claim * claim).sum(axis=tuple(other for other in range(sources) if other != source))
        fused += np.einsum("hrs,rsc->hrc", returned.T * shares(sizes[source], channels), members[source])
    return fused


def _claims(members: Floats, masses: list[Floats], rule: TupleRule) -> tuple[Floats | float, list[Floats]]:
    """Return the fraction of each tuple's conflict that returns to its sets, and each set's weight in dividing it."""
    if rule.claims == BY_MASS:
        return rule.alpha, masses
    sources, sizes = len(members), members.sum(axis=3)
    claims = [0 * mass for mass in masses] if rule.claims == PER_SOURCE else list(masses)
    alpha: Floats | float = rule.alpha
    # In this order, `alpha` spans the whole grid only for the last source's pairs.
    for a, b in sorted(combinations(range(sources), 2), key=max):
        meets = members[a] @ members[b].swapaxes(1, 2)
        if rule.claims == BY_DISTINCT_SET:
            equal = _on_axes((meets == sizes[a][:, :, None]) & (meets == sizes[b][:, None, :]), sources, a, b)
            claims[a], claims[b] = claims[a] * np.where(equal, masses[b], 1), claims[b] * ~equal
            continue
        overlap = _on_axes(meets > 0, sources, a, b)
        alpha = alpha + overlap * (2 / (sources * (sources - 1)))
        if rule.claims == PER_SOURCE:
            claims[a], claims[b] = claims[a] + overlap * masses[a], claims[b] + overlap * masses[b]
    return alpha, claims


def _on_axes(values: Array, sources: int, *axes: int) -> Array:
    """Reshape (rows, sets, ...) values to broadcast against the grid, along the axes of the given sources."""
    rows_last = np.ascontiguousarray(np.moveaxis(values, 0, -1))
    return rows_last[tuple(slice(None) if source in axes else None for source in range(sources))]


class _Intersections:
    """The intersection of each tuple, stored in two factors: that of all sources but the last, and the last's sets."""

    def __init__(self, members: Floats) -> None:
        sources, rows, sets, classes = members.shape
        first, self._last = np.ones((1, rows, classes)), members[-1]
        for source in np.ascontiguousarray(members[:-1].swapaxes(1, 2)):
            first = (first[:, None] * source).reshape(-1, rows, classes)
        self._first = first
        sizes = first.swapaxes(0, 1) @ np.ascontiguousarray(self._last.swapaxes(1, 2))
        self.sizes = np.ascontiguousarray(np.moveaxis(sizes, 0, -1)).reshape(*[sets] * sources, rows)

    def spread(self, values: Floats) -> Floats:
        """Give each class the sum of the (channels, *grid, rows) `values` of the intersections that hold it."""
        tuples, rows, _ = self._first.shape
        by_row = np.ascontiguousarray(values.reshape(len(values), tuples, -1, rows).transpose(0, 3, 2, 1))
        return np.einsum("hrsc,rsc->hrc", by_row @ self._first.swapaxes(0, 1), self._last)
