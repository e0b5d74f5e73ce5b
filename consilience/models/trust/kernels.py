"""Numba implementations of `messages.py` and `Reports.of`, for long batches."""

import numpy as np

from consilience.core.kernels import dot, exp, kernel, largest, log, total_of
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.parameters import Trust

# BLAS runs a product of up to this many multiplications on the calling thread. For a larger one it starts its own
# threads, which compete with the threads that process the chunks.
BLAS_WORK = 250_000


def exponents(trust: Trust, present: Booleans) -> tuple[Floats, Booleans]:
    """Like `messages.exponents`, but `present` is boolean, and a missing source also gets an exponent.

    The caller must mark the sources whose exponent is fixed at 0 as not present.
    """
    overlap = trust.overlap_with, trust.overlap, trust.overlap_spread
    return _exponents(np.ascontiguousarray(present), *overlap, trust.nu_all, trust.nu_few, trust.nu_alone)


def calibrate(trust: Trust, source: int, likelihoods: Floats, column: int, alone: Booleans) -> None:
    """Replace a source's likelihoods, which start at `column`, by its evidence."""
    shifts = [
        shift if shift.any() else shift[:0] for shift in (trust.class_shift_alone[source], trust.class_shift[source])
    ]
    numbers = trust.floor, trust.bias, trust.sharpness_alone, trust.sharpness, trust.allowance
    _calibrate(
        likelihoods,
        column,
        alone,
        trust.class_shares,
        trust.failure_shares,
        *(values[source] for values in numbers),
        *shifts,
    )


def log_messages(trust: Trust, probabilities: Floats, alone: Booleans, fault_rate: Floats, least: float) -> Floats:
    messages = np.multiply(probabilities, 1 / trust.class_shares, order="C")
    for source, values in enumerate(messages):
        calibrate(trust, source, values, 0, alone)
        _faulty_logs(values.ravel(), fault_rate[source], max(least, np.finfo(float).tiny))
    return messages


@kernel
def normalise(likelihoods: Floats, present: Booleans, shares: Floats) -> None:
    """Replace (sources, rows, classes) likelihoods by posteriors, as `Reports.of` defines them."""
    for source in range(len(likelihoods)):
        for row in range(likelihoods.shape[1]):
            values = likelihoods[source, row]
            total = dot(values, shares) if present[source, row] else 0.0
            for label in range(len(shares)):
                values[label] = values[label] * shares[label] / total if total > 0 else shares[label]


@kernel
def tempered_messages(evidence: Floats, classes: int, nu: Floats, fault_rate: Floats, least: float) -> Floats:
    """Return (sources, rows, classes) log messages times `nu`. Each row of `evidence` has the sources side by side."""
    tempered = np.zeros((*nu.shape, classes))
    for row in range(len(evidence)):
        for source in range(len(nu)):
            values, rate, exponent = evidence[row, source * classes :], fault_rate[source], nu[source, row]
            if exponent != 0:
                for label in range(classes):
                    message = (1 - rate) * values[label] + rate
                    tempered[source, row, label] = exponent * log(message if message > least else least)
    return tempered


@kernel
def _faulty_logs(evidence: Floats, fault_rate: float, least: float) -> None:
    for at in range(len(evidence)):
        evidence[at] = log(max(evidence[at] + fault_rate * (1 - evidence[at]), least))


@kernel
def _exponents(
    present: Booleans,
    others: Integers,
    overlap: Floats,
    spread: Floats,
    nu_all: Floats,
    nu_few: Floats,
    nu_alone: Floats,
) -> tuple[Floats, Booleans]:
    sources, rows = present.shape
    count, nu = np.zeros(rows), np.empty((sources, rows))
    for source in range(sources):
        for row in range(rows):
            count[row] += present[source, row]
    for source in range(sources):
        each = spread[source] / max(sources - 1, 1)
        for row in range(rows):
            nu[source, row] = each * (count[row] - present[source, row])
        for rank in range(overlap.shape[1]):
            share, other = overlap[source, rank], others[source, rank]
            if share > 0:
                for row in range(rows):
                    nu[source, row] += share * present[other, row]
        most, few, single = nu_all[source], nu_few[source], nu_alone[source]
        for row in range(rows):
            among = most if most == few else most * few / (most + nu[source, row] * (few - most))
            nu[source, row] = single if count[row] <= 1 else among
    return nu, count <= 1


@kernel
def _calibrate(
    likelihoods: Floats,
    column: int,
    alone: Booleans,
    shares: Floats,
    failure_shares: Floats,
    floor: float,
    bias: Floats,
    sharpness_alone: float,
    sharpness: float,
    allowance: float,
    shift_alone: Floats,
    shift: Floats,
) -> None:
    classes = len(shares)
    inverse = 1 / shares
    block = max(1, BLAS_WORK // classes**2)
    centred, r, terms = np.empty((min(block, len(alone)), classes)), np.empty(classes), np.empty(classes)
    for first in range(0, len(alone), block):
        rows = min(block, len(alone) - first)
        for row in range(rows):
            values, is_alone = likelihoods[first + row, column:], alone[first + row]
            for label in range(classes):
                terms[label] = values[label] * shares[label]
            scale = 1 / total_of(terms)
            power = sharpness_alone if is_alone else sharpness
            if np.isnan(scale):
                centred[row] = 0.0
                continue
            for label in range(classes):
                centred[row, label] = terms[label] * scale - shares[label]
                r[label] = power * log(terms[label] * scale + floor) + bias[label]
            peak = largest(r)
            contamination = 0.0 if is_alone else allowance
            for label in range(classes):
                r[label] = exp(r[label] - peak) * inverse[label]
                terms[label] = r[label] * failure_shares[label]
            unrelated = contamination * total_of(terms)
            for label in range(classes):
                values[label] = (1 - contamination) * r[label] + unrelated
        shifts = centred[:rows] @ shift if len(shift) else centred[:0]
        lone_shifts = centred[:rows] @ shift_alone if len(shift_alone) else centred[:0]
        for row in range(rows):
            values = likelihoods[first + row, column:]
            chosen = lone_shifts if alone[first + row] else shifts
            if len(chosen):
                for label in range(classes):
                    values[label] *= exp(chosen[row, label])
            for label in range(classes):
                terms[label] = values[label] * shares[label]
            scale = 1 / total_of(terms)
            for label in range(classes):
                values[label] *= scale
