"""Batches of consonant masses. Their sets are nested, so each is just the first so many classes of one ranking."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from consilience.core.kernels import kernel, total_of
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence.construction import Construction
from consilience.evidence.sets import TIE_SCALE, rounded

Approximation = Literal["summation", "klx", "inner", "outer"]
_RATIO, _CUMULATIVE = map(get_args(Construction).index, ("ratio", "cumulative"))
# In a batch, k-l-x keeps from 1 to l sets, and stops once no more than this is lost.
KLX_LOSS = 0.01


@dataclass(frozen=True)
class Chains:
    """One consonant mass for each row and source.

    Attributes
    ----------
    order : (rows, sources, classes) integer array
        The classes, the most probable first.
    sizes, masses : (rows, sources, sets) arrays
        The focal sets, the smallest first.
    counts : (rows, sources) integer array
        How many there are; 0 where the source is missing.
    """

    order: Integers
    sizes: Integers
    masses: Floats
    counts: Integers


def chains_of(
    probabilities: Floats,
    present: Booleans,
    reliability: Floats,
    construction: Construction,
    approximation: Approximation,
    k: int,
) -> Chains:
    """Construct, discount and approximate. Where a source is not `present`, its probabilities must still be valid."""
    order = _falling(probabilities)
    dense = _construct(probabilities, order, get_args(Construction).index(construction), np.array(reliability))
    k = min(k, probabilities.shape[-1])
    if approximation == "summation":
        _sum_rest(dense.reshape(-1, dense.shape[-1]), _falling(dense)[..., : k - 1].reshape(present.size, k - 1))
    elif approximation == "klx":
        heaviest = _falling(dense)[..., :k]
        kept = np.take_along_axis(dense, heaviest, axis=-1)
        kept *= rounded(np.cumsum(kept, axis=-1) - kept) < rounded(1 - KLX_LOSS)
        dense[:] = 0
        np.put_along_axis(dense, heaviest, kept / kept.sum(axis=-1, keepdims=True), axis=-1)
    else:
        _cluster(dense.reshape(-1, dense.shape[-1]), k, approximation == "outer")
    return Chains(order, *_packed(dense, present, k))


def _falling(values: Floats) -> Integers:
    """Sort the positions by falling value, those that tie staying in order.

    With its position in the low bits of each value, a plain sort does this, several times faster than argsort.
    """
    bits = values.shape[-1].bit_length()
    keys = _keys(np.ascontiguousarray(values).reshape(-1, values.shape[-1]), bits).reshape(values.shape)
    keys.sort(axis=-1)
    keys &= (1 << bits) - 1
    return keys


@kernel
def _keys(values: Floats, bits: int) -> Integers:
    keys = np.empty(values.shape, np.int64)
    for row in range(len(values)):
        for position in range(values.shape[1]):
            keys[row, position] = (-np.int64(values[row, position] * TIE_SCALE + 0.5) << bits) + position
    return keys


@kernel
def _construct(probabilities: Floats, order: Integers, construction: int, reliability: Floats) -> Floats:
    """Return the discounted mass of the first 1, 2, ... classes; `from_probabilities` has the formulas."""
    classes = order.shape[2]
    dense, falling = np.empty(order.shape), np.zeros(classes + 1)
    for row, source in np.ndindex(reliability.shape):
        given, ranked, own = probabilities[row, source], order[row, source], dense[row, source]
        for position in range(classes):
            falling[position] = given[np.uintp(ranked[position])]
        for position in range(classes):
            value, following = falling[position], falling[position + 1]
            tied = np.floor(value * TIE_SCALE + 0.5) == np.floor(following * TIE_SCALE + 0.5)
            own[position] = 0.0 if tied else (value - following) * (1 if construction == _RATIO else position + 1)
        tie = 0.0
        for position in range(classes if construction == _CUMULATIVE else 0):
            tie += falling[position]
            own[position], tie = (tie, 0.0) if own[position] else (0.0, tie)
        scale = reliability[row, source] / total_of(own)
        for position in range(classes):
            own[position] *= scale
        own[classes - 1] += 1 - reliability[row, source]
    return dense


@kernel
def _sum_rest(dense: Floats, heaviest: Integers) -> None:
    """`dense[i, j]` is the mass of the first j + 1 classes, so the union of some sets is the last of them."""
    kept = np.empty(heaviest.shape[1])
    for row in range(len(dense)):
        for at in range(len(kept)):
            kept[at], dense[row, heaviest[row, at]] = dense[row, heaviest[row, at]], 0.0
        rest, union = total_of(dense[row]), dense.shape[1] - 1
        while union > 0 and dense[row, union] == 0:
            union -= 1
        for position in range(dense.shape[1]):
            dense[row, position] = 0.0
        dense[row, union] = rest
        for at in range(len(kept)):
            dense[row, heaviest[row, at]] += kept[at]


@kernel
def _packed(dense: Floats, present: Booleans, k: int) -> tuple[Integers, Floats, Integers]:
    """List the sets that have mass. Unused places repeat the last set, with no mass."""
    sizes, masses = np.empty((*present.shape, k), np.int64), np.zeros((*present.shape, k))
    counts, found = np.zeros(present.shape, np.int64), np.empty(k + 1, np.int64)
    for row, source in np.ndindex(present.shape):
        count, own = 0, dense[row, source]
        for position in range(len(own)):
            found[np.uintp(count)] = position
            count += own[position] > 0
        for level in range(k):
            sizes[row, source, level] = found[min(level, count - 1)] + 1
            masses[row, source, level] = (
                dense[row, source, found[level]] if level < count and present[row, source] else 0
            )
        counts[row, source] = count * present[row, source]
    return sizes, masses, counts


@kernel
def _cluster(dense: Floats, k: int, outward: bool) -> None:
    """In a chain the cheapest pair is always adjacent, and merging moves the mass of one onto the other."""
    for own in dense:
        for _ in range(np.count_nonzero(own) - k):
            previous, least, moved, target = -1, np.inf, 0, 0
            for position in range(len(own)):
                if own[position] == 0:
                    continue
                if previous >= 0:
                    leaving, staying = (previous, position) if outward else (position, previous)
                    cost = np.floor(own[leaving] * (position - previous) * TIE_SCALE + 0.5)
                    if cost < least:
                        least, moved, target = cost, leaving, staying
                previous = position
            own[target] += own[moved]
            own[moved] = 0.0
