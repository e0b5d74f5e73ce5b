"""Combine batches of mass functions by folding in one source at a time. This is the NumPy implementation.

Equal sets are merged after each source, so on a small frame the number of sources is not limited.
"""

from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Array, Floats, Integers, log_of
from consilience.evidence.bitsets import Bitsets, from_focals, members_of
from consilience.evidence.mass import Mass
from consilience.evidence.rules import combine
from consilience.evidence.sets import gather
from consilience.evidence.tuples import shares

# The methods by which the sources of a row are folded into one mass function.
CONJUNCTIVE, DEMPSTER, DISJUNCTIVE, AVERAGE, MURPHY, CAUTIOUS, BOLD = range(7)
# Rows are processed in blocks, sized so that the largest array has about this many values.
_BLOCK_VALUES = 2**22


class _Focals(NamedTuple):
    """The focal sets of many rows in one list, sorted by row.

    The masses are logarithms, because a set that many sources made negligible can matter after normalising.
    """

    rows: Integers
    sets: Array
    logs: Floats

    def take(self, chosen: Array) -> "_Focals":
        return _Focals(self.rows[chosen], self.sets[chosen], self.logs[chosen])


def combine_folded(packed: Bitsets, method: int, out: Floats) -> None:
    """Write the unnormalised (rows, channels, classes) result."""
    (_, sources, k), classes = packed.masses.shape, out.shape[2]
    if method in (CAUTIOUS, BOLD):
        packed, method, sources = _by_least_weights(packed, method, classes), AVERAGE, 1
        k = packed.masses.shape[2]
    given = sources * k if method in (AVERAGE, MURPHY) else k
    held = given if method == AVERAGE else min(2**classes, given**sources)
    block = max(1, _BLOCK_VALUES // (held * max(given, classes)))
    for start in range(0, len(out), block):
        rows = slice(start, start + block)
        fused = _fold(Bitsets(packed.sets[rows], packed.masses[rows], packed.counts[rows]), method)
        _write_classes(fused, out[rows], rescale=method in (DEMPSTER, MURPHY))


def _fold(packed: Bitsets, method: int) -> _Focals:
    rows, sources, levels = np.nonzero((packed.masses > 0) & (packed.counts > 0)[..., None])
    given = _Focals(rows, packed.sets[rows, sources, levels], log_of(packed.masses[rows, sources, levels]))
    n_present = (packed.counts > 0).sum(axis=1)
    if method in (AVERAGE, MURPHY):
        mean = _merged(given._replace(logs=given.logs - np.log(n_present[rows])))
        parts = (
            [mean.take(n_present[mean.rows] > copy) for copy in range(n_present.max())] if method == MURPHY else [mean]
        )
    else:
        # Each part has the first, second, ... source that is present in a row.
        turns = np.cumsum(packed.counts > 0, axis=1)[rows, sources] - 1
        parts = [given.take(turns == turn) for turn in range(n_present.max())]
    fused = parts[0] if parts else given
    for part in parts[1:]:
        fused = _product(fused, part, len(n_present), unite=method == DISJUNCTIVE)
    return fused


def _product(a: _Focals, b: _Focals, rows: int, *, unite: bool) -> _Focals:
    """Combine each set of `a` with each set of `b` in the same row. A row that `b` lacks is left unchanged."""
    counts = np.bincount(b.rows, minlength=rows)
    partners = counts[a.rows]
    left = np.repeat(np.arange(len(partners)), partners)
    # The pairs of one set of `a` are consecutive, and so are its partners in `b`.
    first_pair, first_partner = np.cumsum(partners) - partners, (np.cumsum(counts) - counts)[a.rows]
    right = np.arange(len(left)) + (first_partner - first_pair)[left]
    sets = a.sets[left] | b.sets[right] if unite else a.sets[left] & b.sets[right]
    paired = _Focals(a.rows[left], sets, a.logs[left] + b.logs[right])
    return _merged(_Focals(*map(np.concatenate, zip(paired, a.take(partners == 0), strict=True))))


def _merged(focals: _Focals) -> _Focals:
    """Add up the masses of equal sets in each row, and drop the empty set, which contributes to no class."""
    focals = focals.take(np.flatnonzero(focals.sets.any(axis=1)))
    rows, sets, logs = focals.take(np.lexsort((*focals.sets.T, focals.rows)))
    is_first = np.ones(len(rows), dtype=bool)
    is_first[1:] = (rows[1:] != rows[:-1]) | (sets[1:] != sets[:-1]).any(axis=1)
    starts = np.flatnonzero(is_first)
    return _Focals(rows[starts], sets[starts], np.logaddexp.reduceat(logs, starts))


def _write_classes(focals: _Focals, out: Floats, *, rescale: bool) -> None:
    """Write each class's total in each channel, from the sets that contain it."""
    rows, starts, counts = np.unique(focals.rows, return_index=True, return_counts=True)
    logs = focals.logs - np.repeat(np.maximum.reduceat(focals.logs, starts), counts) if rescale else focals.logs
    members = members_of(focals.sets, out.shape[2])
    out[:] = 0
    for channel, share in enumerate(shares(members.sum(axis=1, dtype=float), out.shape[1])):
        out[rows, channel] = np.add.reduceat(members * (share * np.exp(logs))[:, None], starts)


def _by_least_weights(packed: Bitsets, method: int, classes: int) -> Bitsets:
    """Apply the cautious or the bold rule a row at a time, and return the results as one source."""
    vacuous, fused = Mass.vacuous(range(classes)), []
    for sets, values, counts in zip(packed.sets, packed.masses, packed.counts, strict=True):
        masses = []
        for source in np.flatnonzero(counts):
            bits = [int.from_bytes(words.astype("<u8").tobytes(), "little") for words in sets[source]]
            masses.append(vacuous.with_bits(gather(zip(bits, values[source].tolist(), strict=True))))
        fused.append([combine(masses, "bold" if method == BOLD else "cautious").bits if masses else {}])
    return from_focals(fused, classes)
