"""Numba kernels for the steps that build `Chains`. Their NumPy implementations in `chain_steps` document them."""

import numpy as np

from consilience.core.kernels import kernel, total_of
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence.chain_steps import CUMULATIVE, RATIO
from consilience.evidence.sets import TIE_SCALE


@kernel
def sort_keys(values: Floats, bits: int) -> Integers:
    keys = np.empty(values.shape, np.int64)
    for row in range(len(values)):
        for position in range(values.shape[1]):
            keys[row, position] = (-np.int64(values[row, position] * TIE_SCALE + 0.5) << bits) + position
    return keys


@kernel
def construct(probabilities: Floats, order: Integers, construction: int, reliability: Floats) -> Floats:
    classes = order.shape[2]
    dense, falling = np.empty(order.shape), np.zeros(classes + 1)
    for row, source in np.ndindex(reliability.shape):
        given, ranked, own = probabilities[row, source], order[row, source], dense[row, source]
        for position in range(classes):
            falling[position] = given[np.uintp(ranked[position])]
        for position in range(classes):
            value, following = falling[position], falling[position + 1]
            tied = np.floor(value * TIE_SCALE + 0.5) == np.floor(following * TIE_SCALE + 0.5)
            own[position] = 0.0 if tied else (value - following) * (1 if construction == RATIO else position + 1)
        tie = 0.0
        for position in range(classes if construction == CUMULATIVE else 0):
            tie += falling[position]
            own[position], tie = (tie, 0.0) if own[position] else (0.0, tie)
        scale = reliability[row, source] / total_of(own)
        for position in range(classes):
            own[position] *= scale
        own[classes - 1] += 1 - reliability[row, source]
    return dense


@kernel
def sum_rest(dense: Floats, heaviest: Integers) -> None:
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
def packed(dense: Floats, present: Booleans, k: int) -> tuple[Integers, Floats, Integers]:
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
def cluster(dense: Floats, k: int, outward: bool) -> None:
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
