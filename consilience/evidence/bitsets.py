"""Batches of general mass functions, in which each focal set is a bit mask of 64-bit words."""

from dataclasses import dataclass

import numpy as np

from consilience.core.numerics import Array, Floats, Integers
from consilience.evidence.chains import Chains
from consilience.evidence.sets import Focal


@dataclass(frozen=True)
class Bitsets:
    """One mass function for each row and source.

    `sets` has the shape (rows, sources, sets, words) and `masses` (rows, sources, sets). `counts`, of shape (rows,
    sources), is the number of sets in use, and 0 for a missing source.
    """

    sets: Array
    masses: Floats
    counts: Integers


def word_count(classes: int) -> int:
    return (classes + 63) // 64


def _as_words(bits: int, words: int) -> Array:
    return np.frombuffer(bits.to_bytes(8 * words, "little"), "<u8")


def members_of(sets: Array, classes: int) -> Array:
    """Unpack the last axis from words into a 0 or 1 for each class."""
    return np.unpackbits(np.ascontiguousarray(sets, "<u8").view(np.uint8), axis=-1, count=classes, bitorder="little")


def from_chains(chains: Chains) -> Bitsets:
    classes = chains.order.shape[-1]
    members = np.zeros((*chains.sizes.shape, 64 * word_count(classes)), dtype=bool)
    members[..., :classes] = np.argsort(chains.order)[:, :, None, :] < chains.sizes[..., None]
    return Bitsets(np.packbits(members, axis=-1, bitorder="little").view("<u8"), chains.masses, chains.counts)


def from_focals(rows: list[list[Focal]], classes: int) -> Bitsets:
    counts, words = np.array([[len(focal) for focal in row] for row in rows]), word_count(classes)
    masses = np.zeros((*counts.shape, counts.max()))
    sets = np.zeros((*masses.shape, words), np.uint64)
    for row, source in np.ndindex(counts.shape):
        for level, (bits, mass) in enumerate(rows[row][source].items()):
            sets[row, source, level] = _as_words(bits, words)
            masses[row, source, level] = mass
    return Bitsets(sets, masses, counts)


def discounted(packed: Bitsets, kept: Floats, size: int) -> Bitsets:
    """Keep the fraction `kept` of each mass, and move the rest to a new focal set: the first `size` classes."""
    sets = np.pad(packed.sets, [(0, 0), (0, 0), (1, 0), (0, 0)])
    masses = np.pad(packed.masses, [(0, 0), (0, 0), (1, 0)])
    sets[:, :, 0] = _as_words((1 << size) - 1, sets.shape[3])
    masses *= kept[..., None]
    masses[:, :, 0] = 1 - kept
    return Bitsets(sets, masses, packed.counts + (packed.counts > 0))
