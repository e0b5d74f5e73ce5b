"""The NumPy implementation of the steps that build `Chains`.

The steps work on a `dense` array, whose entry j is the mass of the set of the j + 1 most probable classes.
"""

from typing import get_args

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence.construction import Construction
from consilience.evidence.sets import rounded

# Kernels take no strings, so a construction is passed as its index in `Construction`.
RATIO, CUMULATIVE = map(get_args(Construction).index, ("ratio", "cumulative"))


def sort_keys(values: Floats, bits: int) -> Integers:
    """Return integer keys that sort the values in descending order, with each value's index in the low `bits`."""
    return (-rounded(values).astype(np.int64) << bits) + np.arange(values.shape[1])


def construct(probabilities: Floats, order: Integers, construction: int, reliability: Floats) -> Floats:
    """Return the discounted `dense` masses. `from_probabilities` gives the formulas."""
    falling = np.take_along_axis(probabilities, order, axis=-1)
    ends_a_tie = np.diff(rounded(falling), append=0) != 0
    if construction == CUMULATIVE:
        reached = np.maximum.accumulate(np.cumsum(falling, axis=-1) * ends_a_tie, axis=-1)
        dense = np.diff(reached, prepend=0)
    else:
        sizes = 1 if construction == RATIO else np.arange(1, order.shape[-1] + 1)
        dense = np.where(ends_a_tie, -np.diff(falling, append=0) * sizes, 0)
    dense *= (reliability / dense.sum(axis=-1))[..., None]
    dense[..., -1] += 1 - reliability
    return dense


def sum_rest(dense: Floats, heaviest: Integers) -> None:
    """Move the mass of all sets but the `heaviest` to their union, which is the largest of them, in place."""
    rows = np.arange(len(dense))
    kept = dense[rows[:, None], heaviest]
    dense[rows[:, None], heaviest] = 0
    rest, union = dense.sum(axis=1), dense.shape[1] - 1 - (dense[:, ::-1] > 0).argmax(axis=1)
    dense[:] = 0
    dense[rows, union] = rest
    dense[rows[:, None], heaviest] += kept


def cluster(dense: Floats, k: int, outward: bool) -> None:
    """Merge sets in place until k are left. Among nested sets, the cheapest pair to merge is always adjacent."""
    positions = np.arange(dense.shape[1])
    while len(rows := np.flatnonzero(np.count_nonzero(dense, axis=1) > k)):
        masses, each = dense[rows], np.arange(len(rows))
        previous = np.full(masses.shape, -1)
        previous[:, 1:] = np.maximum.accumulate(np.where(masses > 0, positions, -1), axis=1)[:, :-1]
        leaving = masses[each[:, None], previous] if outward else masses
        cost = np.where((masses > 0) & (previous >= 0), rounded(leaving * (positions - previous)), np.inf)
        larger = cost.argmin(axis=1)
        moved, target = (previous[each, larger], larger) if outward else (larger, previous[each, larger])
        dense[rows, target] += dense[rows, moved]
        dense[rows, moved] = 0


def packed(dense: Floats, present: Booleans, k: int) -> tuple[Integers, Floats, Integers]:
    """Return the sizes, masses and number of the focal sets. Unused slots repeat the last set, with mass 0."""
    counts, levels = np.count_nonzero(dense, axis=-1)[..., None], np.arange(k)
    found = np.take_along_axis(np.argsort(dense == 0, kind="stable"), np.minimum(levels, counts - 1), axis=-1)
    masses = np.take_along_axis(dense, found, axis=-1) * ((levels < counts) & present[..., None])
    return found + 1, masses, counts[..., 0] * present
