"""Numba kernels that combine general mass functions, given as `Bitsets`."""

import numpy as np

from consilience.core.kernels import inline, kernel
from consilience.core.numerics import LOWEST_LOG, Array, Floats, Integers
from consilience.evidence.bitsets import Bitsets, word_count
from consilience.evidence.chains import Chains
from consilience.evidence.folds import AVERAGE, BOLD, CAUTIOUS, DEMPSTER, DISJUNCTIVE, MURPHY
from consilience.evidence.kernels.tuples import SPARE_ROWS, divide, share
from consilience.evidence.tuples import TupleRule

_ONE, _MIXER = np.uint64(1), np.uint64(0x9E3779B97F4A7C15)
# Plain floats lose precision below about e**-708.
_UNDERFLOW = -650.0
Packed = tuple[Array, Floats]


def from_chains(chains: Chains) -> Bitsets:
    words = word_count(chains.order.shape[-1])
    sets = np.zeros((*chains.sizes.shape, words), np.uint64)
    _fill_chains(chains.order, chains.sizes, chains.counts, sets)
    return Bitsets(sets, chains.masses, chains.counts)


def combine_tuples(packed: Bitsets, rule: TupleRule, out: Floats) -> None:
    _combine_tuples(packed.sets, packed.masses, packed.counts, rule, out)


def combine_folded(packed: Bitsets, method: int, out: Floats) -> None:
    _combine_folded(packed.sets, packed.masses, packed.counts, method, out)


@kernel
def _fill_chains(order: Integers, sizes: Integers, counts: Integers, sets: Array) -> None:
    for row in range(len(order)):
        for source in range(order.shape[1]):
            own, start = sets[row, source], 0
            for level in range(counts[row, source]):
                for word in range(own.shape[1] if level else 0):
                    own[level, word] = own[level - 1, word]
                for label in order[row, source, start : sizes[row, source, level]]:
                    own[level, label >> 6] |= _ONE << np.uint64(label & 63)
                start = sizes[row, source, level]


@inline
def _popcount(word: np.uint64) -> int:
    count = 0
    while word:
        word &= word - _ONE
        count += 1
    return count


@inline
def _size(words: Array) -> int:
    size = 0
    for word in words:
        size += _popcount(word)
    return size


@kernel
def _spread(words: Array, mass: float, out: Floats) -> None:
    """Add a set's mass to the (channels, classes) result, for each of its classes."""
    size = _size(words)
    for channel in range(len(out)):
        value = mass * share(channel, size)
        for position in range(len(words) if value else 0):
            word = words[position]
            while word:
                out[channel, 64 * position + _popcount((word ^ (word - _ONE)) >> _ONE)] += value
                word &= word - _ONE


@kernel
def _combine_tuples(sets: Array, masses: Floats, counts: Integers, rule: TupleRule, out: Floats) -> None:
    """Visit every tuple of one set from each source that is present."""
    _, sources, levels, words = sets.shape
    at, pairs = np.zeros(sources, np.int64), 1 + np.arange(sources * sources).reshape(sources, sources)
    common, union = np.empty((2, words), np.uint64)
    # `divide` works on lanes of rows. Here it gets a single lane, and row 0 of `meets` is the whole tuple's
    # intersection.
    meets, scratch = np.empty((1 + sources * sources, 1)), np.empty((sources + SPARE_ROWS, 1))
    unions, to_common, to_union = np.empty((1, 1)), np.empty((1, 1)), np.empty((1, 1))
    for row in range(len(sets)):
        out[row] = 0.0
        own, values = sets[row].reshape(-1, words), masses[row].reshape(-1, 1)
        sizes, returned = np.array([float(_size(one)) for one in own]).reshape(-1, 1), np.zeros_like(values)
        active = np.flatnonzero(counts[row])
        count, axis, chosen = len(active), 0, active.copy()
        while axis < count:
            common[:], union[:], meets[:] = ~np.uint64(0), 0, 0.0
            for member in range(count):
                chosen[member] = active[member] * levels + at[member]
                for word in range(words):
                    bits = own[chosen[member], word]
                    common[word] &= bits
                    union[word] |= bits
                    for other in range(member):
                        meets[pairs[member, other], 0] += _popcount(bits & own[chosen[other], word])
            meets[0, 0], unions[0, 0] = _size(common), _size(union)
            divide(rule, 1, values, sizes, chosen, meets, pairs, 0, unions, scratch, to_common, to_union, returned)
            _spread(common, to_common[0, 0], out[row])
            _spread(union, to_union[0, 0], out[row])
            axis = 0
            while axis < count and at[axis] + 1 == counts[row, active[axis]]:
                at[axis] = 0
                axis += 1
            if axis < count:
                at[axis] += 1
        for position in range(len(own)):
            _spread(own[position], returned[position, 0], out[row])


@kernel
def _combine_folded(sets: Array, masses: Floats, counts: Integers, method: int, out: Floats) -> None:
    """Fold in one source at a time, merging equal sets, so that a small frame allows any number of sources."""
    whole = np.zeros((1, sets.shape[3]), np.uint64)
    for label in range(out.shape[2]):
        whole[0, label >> 6] |= _ONE << np.uint64(label & 63)
    for row in range(len(sets)):
        out[row] = 0.0
        active = np.flatnonzero(counts[row])
        parts = [
            (sets[row, source, : counts[row, source]], masses[row, source, : counts[row, source]]) for source in active
        ]
        if len(parts) > 1:
            if method in (AVERAGE, MURPHY):
                pooled, values = _merged(sets[row].reshape(-1, sets.shape[3]), masses[row].ravel(), False)
                parts = [(pooled, values / len(active))] * (len(active) if method == MURPHY else 1)
            elif method in (CAUTIOUS, BOLD):
                parts = _least_weights(parts, whole, whole[0] * np.uint64(method == BOLD))
        if not len(parts):
            continue
        # A set that many sources made negligible can matter after normalising, so a product that might underflow is
        # computed in log space. That is slower, and seldom needed.
        logs = method in (DEMPSTER, MURPHY) and sum([np.log(part[1].min()) for part in parts]) < _UNDERFLOW
        parts = [(part[0], np.log(part[1])) for part in parts] if logs else parts
        fused, values = parts[0]
        for part in parts[1:]:
            fused, values = _product(fused, values, part[0], part[1], method in (DISJUNCTIVE, BOLD), logs)
        if logs:
            values = np.where(np.array([_size(words) > 0 for words in fused]), values, -np.inf)
            values = np.exp(values - max(values.max(), LOWEST_LOG))
        for level in range(len(values)):
            _spread(fused[level], values[level], out[row])


@kernel
def _product(a: Array, a_values: Floats, b: Array, b_values: Floats, unite: bool, logs: bool) -> Packed:
    sets, values = np.empty((len(a) * len(b), a.shape[1]), np.uint64), np.empty(len(a) * len(b))
    for i in range(len(a)):
        for j in range(len(b)):
            values[i * len(b) + j] = a_values[i] + b_values[j] if logs else a_values[i] * b_values[j]
            for word in range(a.shape[1]):
                sets[i * len(b) + j, word] = a[i, word] | b[j, word] if unite else a[i, word] & b[j, word]
    return _merged(sets, values, logs)


@kernel
def _merged(sets: Array, values: Floats, logs: bool) -> Packed:
    """Add up the values of equal sets, through a hash table, and drop those that are 0."""
    bits = 1
    while 1 << bits < 2 * len(sets):
        bits += 1
    table = np.full(1 << bits, -1, np.int32)
    distinct, totals, count = np.empty_like(sets), np.full(len(sets), -np.inf if logs else 0.0), 0
    for position in range(len(sets)):
        if values[position] == 0 and not logs:
            continue
        code = np.uint64(0)
        for word in sets[position]:
            code = (code ^ word) * _MIXER
        slot = np.int64(code >> np.uint64(64 - bits))
        while table[slot] >= 0 and _differ(sets[position], distinct[table[slot]]):
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:
            table[slot], count = count, count + 1
            for word in range(sets.shape[1]):
                distinct[count - 1, word] = sets[position, word]
        total = totals[table[slot]]
        totals[table[slot]] = np.logaddexp(total, values[position]) if logs else total + values[position]
    return distinct[:count], totals[:count]


@inline
def _differ(a: Array, b: Array) -> bool:
    return not (_is_subset(a, b) and _is_subset(b, a))


@inline
def _is_subset(a: Array, b: Array) -> bool:
    outside = np.uint64(0)
    for word in range(len(a)):
        outside |= a[word] & ~b[word]
    return not outside


@kernel
def _least_weights(parts: list[Packed], whole: Array, flip: Array) -> list[Packed]:
    """Return the simple masses whose combination is the cautious rule's result, or the bold rule's if `flip` is set.

    The method is that of `sets.weights`. It is applied to every intersection of any one source's focal sets; a source
    that lacks an intersection gives it the weight 1.
    """
    candidates = whole
    for sets, _ in parts:
        closure = whole
        for level in range(len(sets)):
            pair = np.vstack((sets[level : level + 1] ^ flip, whole))
            closure, _ = _product(closure, np.ones(len(closure)), pair, np.ones(2), False, False)
        candidates, _ = _merged(np.vstack((candidates, closure)), np.ones(len(candidates) + len(closure)), False)
    candidates = candidates[np.argsort(np.array([-_size(words) for words in candidates]))]
    least, logs = np.full(len(candidates), np.inf), np.zeros(len(candidates))
    for sets, values in parts:
        flipped, ignorance = sets ^ flip, 0.0
        for at in range(len(candidates)):
            commonality = 0.0
            for level in range(len(sets)):
                commonality += values[level] * _is_subset(candidates[at], flipped[level])
            ignorance = ignorance if at else commonality
            logs[at] = np.log(ignorance / commonality)
            for larger in range(at):
                logs[at] -= logs[larger] * _is_subset(candidates[at], candidates[larger])
            least[at] = min(least[at], logs[at])
    return [
        (np.vstack((candidates[at : at + 1], whole)) ^ flip, np.array([1 - np.exp(least[at]), np.exp(least[at])]))
        for at in range(len(candidates))
    ]
