"""A Numba kernel that combines consonant mass functions without building any set.

Number each source's sets from the smallest, and let r(i) give, for each source, its first set that holds class i.
Class i is in the intersection of the tuple j if j >= r(i) on every axis, and outside its union if j < r(i) on every
axis. So running sums over a grid of tuples give the size of every intersection and union, and afterwards what each
class receives from all of them. The cost is that of the grid, plus one look-up for each class.
"""

import numpy as np

from consilience.core.kernels import inline, kernel
from consilience.core.numerics import Floats, Integers
from consilience.evidence.chains import Chains
from consilience.evidence.kernels.tuples import SPARE_ROWS, divide, share
from consilience.evidence.tuples import BELIEF, DROPPED, PIGNISTIC, PLAUSIBILITY, TupleRule, grids

# Rows are handled this many at a time, as the last axis of every grid, so that all inner loops are vectorised.
_LANES = 32
_MAX_GRID_VALUES = 2**19
_IN_PLACE = -1


def combine_nested(chains: Chains, rule: TupleRule, out: Floats) -> None:
    """Write the unnormalised (rows, channels, classes) result."""
    out[~chains.counts.any(axis=1)] = 0
    for rows, active, k in grids(chains.counts):
        lanes = max(1, min(_LANES, len(rows), _MAX_GRID_VALUES // (k + 1) ** active.shape[1]))
        _combine(chains.order, chains.sizes, chains.masses, rows, active, k, lanes, rule, out)


@kernel
def _combine(
    order: Integers,
    all_sizes: Integers,
    all_masses: Floats,
    rows: Integers,
    active: Integers,
    k: int,
    lanes: int,
    rule: TupleRule,
    out: Floats,
) -> None:
    count, classes = active.shape[1], order.shape[2]
    # Each axis has one more position than there are sets. It stands for "no set has the class", and for "no
    # constraint".
    strides = (k + 1) ** np.arange(count)
    cells, diagonal = (k + 1) ** count, strides.sum()
    inside, outside, sums = np.empty((cells, lanes)), np.empty((cells, lanes)), np.empty((cells, lanes))
    to_common, to_union = np.zeros((cells, lanes)), np.zeros((cells, lanes))
    masses, sizes, returned = np.zeros((count * k, lanes)), np.zeros((count * k, lanes)), np.empty((count * k, lanes))
    cell_of, levels = np.empty((lanes, classes), np.uintp), np.empty(classes + 1, np.int64)
    for first in range(0, len(rows), lanes):
        block = rows[first : first + lanes]
        cell_of[:], inside[:], outside[:], returned[:] = 0, 0.0, 0.0, 0.0
        for lane, row in enumerate(block):
            for axis in range(count):
                source, levels[:], level = active[row, axis], 0, 0
                for at in range(k):
                    masses[axis * k + at, lane] = all_masses[row, source, at]
                    sizes[axis * k + at, lane] = all_sizes[row, source, at]
                    levels[all_sizes[row, source, at]] += strides[axis]
                for position in range(classes):
                    level += levels[position]
                    cell_of[lane, np.uintp(order[row, source, position])] += np.uintp(level)
            for label in range(classes):
                inside[cell_of[lane, label], lane] += 1
                outside[cell_of[lane, label], lane] -= rule.claims != DROPPED
        _running_sums(inside, inside, _IN_PLACE, k + 1, False, inside)
        if rule.claims != DROPPED:
            # The size of a tuple's union is the number of classes, minus those that lie beyond it on every axis.
            for lane in range(lanes):
                outside[cells - 1, lane] += classes
            _running_sums(outside, outside, _IN_PLACE, k + 1, True, outside)
        _visit_tuples(
            rule, k, strides, masses, sizes, inside, outside[diagonal:], to_common, to_union[diagonal:], returned
        )

        for channel in range(out.shape[1]):
            _running_sums(to_common, inside, channel, k + 1, True, sums)
            for lane, row in enumerate(block):
                for label in range(classes):
                    out[row, channel, label] = sums[cell_of[lane, label], lane]
            if rule.claims == DROPPED:
                continue
            # A union that receives anything holds two classes or more, and so adds nothing to a class's belief.
            if channel != BELIEF:
                _running_sums(to_union, outside, channel, k + 1, False, sums)
            for lane, row in enumerate(block):
                for label in range(classes if channel != BELIEF else 0):
                    out[row, channel, label] += max(sums[cells - 1, lane] - sums[cell_of[lane, label], lane], 0.0)
                for axis in range(count):
                    own = slice(axis * k, (axis + 1) * k)
                    _give_back(
                        order[row, active[row, axis]], sizes[own, lane], returned[own, lane], channel, out[row, channel]
                    )


@kernel
def _visit_tuples(
    rule: TupleRule,
    k: int,
    strides: Integers,
    masses: Floats,
    sizes: Floats,
    inside: Floats,
    unions: Floats,
    to_common: Floats,
    to_union: Floats,
    returned: Floats,
) -> None:
    count, lanes = len(strides), inside.shape[1]
    at, chosen, pairs = np.zeros(count, np.int64), np.empty(count, np.int64), np.empty((count, count), np.int64)
    scratch, axis = np.empty((count + SPARE_ROWS, lanes)), 0
    while axis < count:
        cell = 0
        for axis in range(count):
            chosen[axis], cell = axis * k + at[axis], cell + at[axis] * strides[axis]
            for other in range(axis):
                pairs[axis, other] = len(inside) - 1 - (k - at[axis]) * strides[axis] - (k - at[other]) * strides[other]
        divide(rule, lanes, masses, sizes, chosen, inside, pairs, cell, unions, scratch, to_common, to_union, returned)
        axis = 0
        while axis < count and at[axis] + 1 == k:
            at[axis] = 0
            axis += 1
        if axis < count:
            at[axis] += 1


@inline
def _give_back(order: Integers, sizes: Floats, returned: Floats, channel: int, out: Floats) -> None:
    """Divide the conflict that was returned to a source's sets among their classes, from the largest set down."""
    running = 0.0
    for level in range(len(sizes) - 1, -1, -1):
        running += returned[level] * share(channel, sizes[level])
        for position in range(np.uintp(sizes[level - 1] if level else 0), np.uintp(sizes[level])):
            out[np.uintp(order[position])] += running


@kernel
def _running_sums(values: Floats, sizes: Floats, channel: int, places: int, backwards: bool, out: Floats) -> None:
    """Compute cumulative sums of the grid along every axis, forwards or `backwards`.

    The summands are each class's share of `values`, for sets of the given `sizes`. With the channel _IN_PLACE they are
    `out` itself. The grid is finished one slab at a time, while that slab is in the processor's L1 cache.
    """
    flat, masses, counts = out.ravel(), values.ravel(), sizes.ravel()
    slab, towards = len(flat) // places, 1 if backwards else -1
    for number in range(places):
        first = slab * (places - 1 - number if backwards else number)
        own, own_masses, own_counts = flat[first : first + slab], masses[first:], counts[first:]
        # With the channel a constant in each loop, the loops have no branch and are vectorised.
        for at in range(slab if channel == PIGNISTIC else 0):
            own[at] = own_masses[at] * share(PIGNISTIC, own_counts[at])
        for at in range(slab if channel == PLAUSIBILITY else 0):
            own[at] = own_masses[at] * share(PLAUSIBILITY, own_counts[at])
        for at in range(slab if channel == BELIEF else 0):
            own[at] = own_masses[at] * share(BELIEF, own_counts[at])
        run = out.shape[1]
        while run < slab:
            for start in range(0, slab, run * places):
                for step in range(1, places):
                    target = start + run * (places - 1 - step if backwards else step)
                    _add(own, target, target + towards * run, run)
            run *= places
        if number:
            _add(flat, first, first + towards * slab, slab)


@inline
def _add(flat: Floats, target: int, source: int, length: int) -> None:
    to, come = np.uintp(target), np.uintp(source)
    for at in range(np.uintp(length)):
        flat[to + at] += flat[come + at]
