"""The Numba kernel that passes messages for a batch of rows, in log space.

Messages are logarithms, so no product underflows and a zero is -inf. They live in `work[slot, lane]`: a slot is
one entry of one message, and a lane is one of the rows being handled together. Inner loops run over the lanes, which
the compiler vectorises however few states a node has.

A step is (kind, first slot, number of slots, start in `indices`, start in `constants`, a, b, c). Each function below
says what its kind of step stores in those two arrays. The slots from `scratch` on are temporary space for any step.
"""

import numpy as np

from consilience.core.kernels import exp, inline, kernel, log
from consilience.core.numerics import LOWEST_LOG, Booleans, Floats, Integers

SUM_PRODUCT, LOOKUP, SOFT_ENTRY, READ_DISTRIBUTION, READ_LOGS = range(5)
STEP_FIELDS = 8
# The extra slots after a step's scratch space, which hold a maximum and a sum.
SPARE_SLOTS = 2
# From this many entries on, a lookup vectorises along the table's row instead of across the lanes.
_WIDE = 12
# A narrow lookup adds this many ports in one pass.
_FEW = 3


@kernel
def run(
    steps: Integers,
    indices: Integers,
    constants: Floats,
    codes: Integers,
    likelihoods: Floats,
    nu: Floats,
    work: Floats,
    scratch: int,
    lanes: int,
    out: Floats,
    impossible: Booleans,
) -> None:
    """Fill `out`, and mark the `impossible` rows. An undefined distribution is left as NaN."""
    for first in range(0, len(out), lanes):
        count = min(lanes, len(out) - first)
        for step in range(len(steps)):
            kind, slot, size, at, start, a, b, c = steps[step]
            own, values = indices[at:], constants[start:]
            if kind == SUM_PRODUCT:
                _sum_product(work, count, slot, size, scratch, own, values, a, b)
            elif kind == LOOKUP and size < _WIDE:
                _narrow_lookup(work, count, slot, size, own, values, a, b, codes, nu, first)
            elif kind == LOOKUP:
                _wide_lookup(work, count, slot, size, own, values, a, b, codes, nu, first)
            elif kind == SOFT_ENTRY:
                _soft_entry(
                    work, count, slot, size, scratch, own, values, a, b, c, codes, likelihoods[first:], nu, first
                )
            elif kind == READ_DISTRIBUTION:
                _read_distribution(work, count, slot, size, scratch, out[first:], a, impossible[first:])
            else:
                _read(work, count, slot, size, out[first:], a)


@inline
def _exponent(nu: Floats, tempered: int, port: int, row: int) -> float:
    return nu[port, np.uintp(row if nu.shape[1] > 1 else 0)] if tempered else 1.0


@inline
def _fill(work: Floats, count: int, slot: int, value: float) -> None:
    for lane in range(count):
        work[slot, lane] = value


@inline
def _exponentiate(work: Floats, count: int, source: int, size: int, scratch: int) -> tuple[int, int]:
    """Put exp(x - max x) of `size` slots in the scratch. Return the slots that hold the maximum and the sum."""
    peak, total = scratch + size, scratch + size + 1
    _fill(work, count, peak, LOWEST_LOG)
    _fill(work, count, total, 0.0)
    for entry in range(size):
        for lane in range(count):
            value, best = work[source + entry, lane], work[peak, lane]
            work[peak, lane] = value if value > best else best
    for entry in range(size):
        for lane in range(count):
            work[scratch + entry, lane] = exp(work[source + entry, lane] - work[peak, lane])
        for lane in range(count):
            work[total, lane] += work[scratch + entry, lane]
    return peak, total


@kernel
def _sum_product(
    work: Floats,
    count: int,
    slot: int,
    size: int,
    scratch: int,
    slots: Integers,
    table: Floats,
    terms: int,
    inputs: int,
) -> None:
    """Each entry is a sum of `terms` products. A product has one constant, and one index for each input's slot."""
    for entry in range(size):
        target = slot + entry if terms == 1 else scratch
        kept = 0
        for term in range(entry * terms, (entry + 1) * terms):
            if table[term] == -np.inf and terms > 1:
                continue
            _fill(work, count, target + kept, table[term])
            for factor in range(term * inputs, (term + 1) * inputs):
                source = slots[factor]
                for lane in range(count):
                    work[target + kept, lane] += work[source, lane]
            kept += 1
        if terms > 1:
            peak, total = _exponentiate(work, count, scratch, kept, scratch + terms)
            for lane in range(count):
                work[slot + entry, lane] = work[peak, lane] + log(work[total, lane])


@kernel
def _narrow_lookup(
    work: Floats,
    count: int,
    slot: int,
    size: int,
    layout: Integers,
    tables: Floats,
    ports: int,
    tempered: int,
    codes: Integers,
    nu: Floats,
    first: int,
) -> None:
    """Add up one table row from each port. The indices are (port, start of its table) pairs."""
    rows, weights = np.empty((_FEW, count), np.uintp), np.empty((_FEW, count))
    for entry in range(size):
        _fill(work, count, slot + entry, 0.0)
    for group in range(0, ports, _FEW):
        for member in range(_FEW):
            at = min(group + member, ports - 1)
            port, start, used = layout[2 * at], layout[2 * at + 1], group + member < ports
            states, given = codes[port, first:], nu[port, first if nu.shape[1] > 1 else 0 :]
            constant = used * (given[0] if tempered else 1.0)
            for lane in range(count):
                weights[member, lane] = constant
            for lane in range(count if used and tempered and nu.shape[1] > 1 else 0):
                weights[member, lane] = given[lane]
            for lane in range(count):
                # A port with exponent 0 reads the row of zeros, because 0 * log 0 must be 0.
                rows[member, lane] = start + (states[lane] + 1) * size if weights[member, lane] > 0.0 else start
        for entry in range(size):
            table = tables[entry:]
            for lane in range(count):
                total = work[slot + entry, lane]
                for member in range(_FEW):
                    total += weights[member, lane] * table[rows[member, lane]]
                work[slot + entry, lane] = total


@kernel
def _wide_lookup(
    work: Floats,
    count: int,
    slot: int,
    size: int,
    layout: Integers,
    tables: Floats,
    ports: int,
    tempered: int,
    codes: Integers,
    nu: Floats,
    first: int,
) -> None:
    """As `_narrow_lookup`, one lane at a time. Missing ports cost nothing, and four rows are added in each pass."""
    total, rows, weights = np.empty(size), np.empty(ports + 4, np.uintp), np.empty(ports + 4)
    for lane in range(count):
        active = 0
        for member in range(ports):
            port = layout[2 * member]
            state, weight = codes[port, first + lane], _exponent(nu, tempered, port, first + lane)
            rows[active], weights[active] = layout[2 * member + 1] + (state + 1) * size, weight
            active += (state >= 0) & (weight > 0.0)
        for padding in range(active, active + 4):
            rows[padding], weights[padding] = 0, 0.0
        total[:] = 0.0
        for at in range(0, active, 4):
            a, b, c, d = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
            wa, wb, wc, wd = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
            for entry in range(size):
                k = np.uintp(entry)
                total[entry] += wa * tables[a + k] + wb * tables[b + k] + wc * tables[c + k] + wd * tables[d + k]
        for entry in range(size):
            work[np.uintp(slot + entry), lane] = total[entry]


@kernel
def _soft_entry(
    work: Floats,
    count: int,
    slot: int,
    size: int,
    scratch: int,
    layout: Integers,
    table: Floats,
    port: int,
    tempered: int,
    states: int,
    codes: Integers,
    likelihoods: Floats,
    nu: Floats,
    first: int,
) -> None:
    """Compute nu * log(T @ e), where T is a row that all entries share plus a sparse matrix.

    The indices are the port's first column, then the matrix's row bounds and columns. The constants are the shared
    row, then the matrix's values.
    """
    column, bounds, columns = layout[0], layout[1:], layout[size + 2 :]
    shared, weights = scratch + states, scratch + states + 1
    for lane in range(count):
        present = codes[port, first + lane] >= 0
        work[weights, lane] = _exponent(nu, tempered, port, first + lane) if present else 0.0
        for state in range(states):
            work[np.uintp(scratch + state), lane] = likelihoods[lane, np.uintp(column + state)] if present else 1.0
    _fill(work, count, shared, 0.0)
    for state in range(states):
        value = table[state]
        for lane in range(count):
            work[shared, lane] += value * work[scratch + state, lane]
    for entry in range(size):
        target = slot + entry
        for lane in range(count):
            work[target, lane] = work[shared, lane]
        for cell in range(bounds[entry], bounds[entry + 1]):
            value, source = table[states + cell], scratch + columns[cell]
            for lane in range(count):
                work[target, lane] += value * work[source, lane]
        for lane in range(count):
            message = work[weights, lane] * log(work[target, lane])
            work[target, lane] = message if work[weights, lane] > 0.0 else 0.0


@kernel
def _read_distribution(
    work: Floats, count: int, slot: int, size: int, scratch: int, out: Floats, column: int, impossible: Booleans
) -> None:
    _, total = _exponentiate(work, count, slot, size, scratch)
    for lane in range(count):
        impossible[lane] |= work[total, lane] == 0.0
    for entry in range(size):
        for lane in range(count):
            work[scratch + entry, lane] /= work[total, lane]
    _read(work, count, scratch, size, out, column)


@kernel
def _read(work: Floats, count: int, slot: int, size: int, out: Floats, column: int) -> None:
    for entry in range(size):
        source, target = np.uintp(slot + entry), np.uintp(column + entry)
        for lane in range(count):
            out[lane, target] = work[source, lane]
