"""Numba implementations of `explanation.py`, for long batches.

The posterior without a source is the full posterior divided by that source's tempered message, which takes one exp for
each source and class. The loops are vectorised along the classes if there are many, and otherwise across a block of
rows.
"""

from typing import NamedTuple

import numpy as np

from consilience.core.kernels import dot, exp, inline, kernel, largest, log, summing
from consilience.core.numerics import LOWEST_LOG, Booleans, Floats, Integers

_BLOCK_ROWS = 256
_MANY_CLASSES = 12
# With many classes, their number is padded to a multiple of this, so that no scalar remainder loop is needed.
_VECTOR = 8
# A tempered message whose logarithms span more than this cannot be divided out: the quotient might overflow.
_WIDEST_SPAN = 600.0
# The first message of a table is flat, and stands for a missing one.
_FLAT = np.uintp(0)


class _Table(NamedTuple):
    """Messages, scaled so that the largest entry of each is 1, with their logarithms and the span of those."""

    logs: Floats
    values: Floats
    span: Floats
    under_shares: Floats
    under_failures: Floats


@kernel
def rank(probability: Floats, best: Integers, second: Integers, entropy: Floats) -> None:
    terms = np.empty((_BLOCK_ROWS, probability.shape[1]))
    for first in range(0, len(probability), _BLOCK_ROWS):
        block = probability[first : first + _BLOCK_ROWS]
        given, flat = block.ravel(), terms.ravel()
        for at in range(len(given)):
            flat[at] = -given[at] * log(given[at]) if given[at] > 0 else 0.0
        for row in range(len(block)):
            # No branch depends on the probabilities: it would be mispredicted.
            top = 0
            next_best = 0
            highest = block[row, 0]
            next_highest = -1.0
            total = terms[row, 0]
            for label in range(1, block.shape[1]):
                p = block[row, label]
                total = total + terms[row, label]
                wins, places = p > highest, p > next_highest
                next_best += places * (label - next_best) + wins * (top - label)
                top += wins * (label - top)
                highest, next_highest = max(highest, p), max(next_highest, min(highest, p))
            best[first + row] = top
            second[first + row] = next_best
            entropy[first + row] = max(total, 0.0)


@kernel
def explain(
    messages: Floats,
    chosen: Integers,
    present: Booleans,
    nu: Floats,
    fault_rate: Floats,
    allowance: Floats,
    shares: Floats,
    failure_shares: Floats,
    log_prior: Floats,
    best: Integers,
    second: Integers,
    conflict: Floats,
    support: Floats,
    fault: Floats,
) -> bool:
    """Fill `conflict`, `support` and `fault`. Return False if a message spans too wide a range to be divided out.

    `chosen`, `present` and `nu` are (sources, rows). `log_prior` has either one row or one for each row.
    """
    table = _scaled(messages, shares, failure_shares)
    sources, rows = chosen.shape
    worked = True
    entries, weights = np.empty((sources, _BLOCK_ROWS), np.uintp), np.empty((sources, _BLOCK_ROWS))
    predicted, faults = np.empty((sources, _BLOCK_ROWS)), np.empty(_BLOCK_ROWS)
    active = np.empty(_BLOCK_ROWS)
    agreement = np.empty(_BLOCK_ROWS)
    fallible = fault_rate + allowance > 0
    for first in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - first)
        active[:] = 0.0
        for source in range(sources):
            is_present, picked, given = present[source, first:], chosen[source, first:], nu[source, first:]
            for row in range(count):
                entries[source, row], weights[source, row] = (
                    (picked[row] + 1) * is_present[row],
                    given[row] * is_present[row],
                )
                active[row] += weights[source, row] > 0
        prior = log_prior[first:] if len(log_prior) > 1 else log_prior
        if len(shares) < _MANY_CLASSES:
            _predict_across_rows(table, entries, weights, count, prior, fallible, agreement, predicted)
        else:
            _predict_along_classes(table, entries, weights, count, prior, fallible, agreement, predicted)
        conflicts, tops, nexts = conflict[first:], best[first:], second[first:]
        supports, all_faults = support[first:], fault[first:]
        for row in range(count):
            conflicts[row] = 1 - exp(agreement[row] / (active[row] - 1)) if active[row] > 1 else 0.0
        for source in range(sources):
            rate = fault_rate[source]
            allowed = allowance[source]
            too_sharp = False
            for row in range(count):
                entry, weight = entries[source, row], weights[source, row]
                ahead, behind = table.logs[entry, np.uintp(tops[row])], table.logs[entry, np.uintp(nexts[row])]
                supports[row, source] = weight * (ahead - behind) if (weight > 0) & (ahead != behind) else 0.0
                too_sharp |= weight * table.span[entry] > _WIDEST_SPAN
                faults[row] = (
                    rate * table.under_shares[entry]
                    + (1 - rate) * allowed * (active[row] > 1) * table.under_failures[entry]
                )
            worked &= not (too_sharp and fallible[source])
            for row in range(count):
                counts = (entries[source, row] > 0) & (rate + allowed * (active[row] > 1) > 0)
                # Where the other sources rule out every class, they give no evidence about this one.
                share = rate if np.isnan(predicted[source, row]) else min(faults[row] / predicted[source, row], 1.0)
                faults[row] = share if counts else 0.0
            for row in range(count):
                all_faults[row, source] = faults[row]
    return worked


@kernel
def _scaled(messages: Floats, shares: Floats, failure_shares: Floats) -> _Table:
    count = len(messages) + 1
    classes = len(shares)
    width = classes if classes < _MANY_CLASSES else -(-classes // _VECTOR) * _VECTOR
    logs, values, negated = np.zeros((count, width)), np.empty((count, width)), np.empty(classes)
    span, under_shares, under_failures = np.zeros(count), np.empty(count), np.empty(count)
    for entry in range(1, count):
        peak = largest(messages[entry - 1])
        for label in range(classes):
            logs[entry, label] = messages[entry - 1, label] - peak
            negated[label] = -logs[entry, label]
        span[entry] = largest(negated)
    flat_logs, flat_values = logs.ravel(), values.ravel()
    for at in range(len(flat_logs)):
        flat_values[at] = exp(flat_logs[at])
    for entry in range(count):
        under_shares[entry], under_failures[entry] = dot(shares, values[entry]), dot(failure_shares, values[entry])
    return _Table(logs, values, span, under_shares, under_failures)


@kernel
def _predict_along_classes(
    table: _Table,
    entries: Integers,
    weights: Floats,
    count: int,
    log_prior: Floats,
    fallible: Booleans,
    agreement: Floats,
    predicted: Floats,
) -> None:
    """Find the largest log product of the messages, and each message's mean under the other sources' posterior."""
    logs = table.logs
    values = table.values
    classes = log_prior.shape[1]
    total = np.empty(logs.shape[1])
    for row in range(count):
        total[:classes], total[classes:] = 0.0, -np.inf
        for source in range(len(entries)):
            entry, weight = entries[source, row], weights[source, row]
            if weight > 0:
                for label in range(len(total)):
                    total[label] += weight * logs[entry, label]
        agreement[row] = largest(total)
        for label in range(classes):
            total[label] += log_prior[min(row, len(log_prior) - 1), label]
        top = largest(total)
        for label in range(classes):
            total[label] -= top
        for source in range(len(entries)):
            entry, weight = entries[source, row], weights[source, row]
            if entry > 0 and fallible[source]:
                predicted[source, row] = _expected(values[entry], total, weight, logs[entry if weight > 0 else _FLAT])


@summing
def _expected(values: Floats, log_posterior: Floats, weight: float, logs: Floats) -> float:
    """Average `values` under the posterior that is left when one tempered message is divided out."""
    weighted = total = 0.0
    for label in range(len(values)):
        chance = exp(log_posterior[label] - weight * logs[label])
        weighted, total = weighted + chance * values[label], total + chance
    return weighted / total


@kernel
def _predict_across_rows(
    table: _Table,
    entries: Integers,
    weights: Floats,
    count: int,
    log_prior: Floats,
    fallible: Booleans,
    agreement: Floats,
    predicted: Floats,
) -> None:
    """Like `_predict_along_classes`, with the rows as the innermost loop."""
    logs = table.logs
    sources, classes = len(entries), logs.shape[1]
    messages, total = np.empty((sources, classes, count)), np.zeros((classes, count))
    top, sums = np.full(count, LOWEST_LOG), np.empty(count)
    agreement[:] = LOWEST_LOG
    for label in range(classes):
        for source in range(sources):
            for row in range(count):
                messages[source, label, row] = logs[entries[source, row], label]
            for row in range(count):
                total[label, row] += _tempered(messages[source, label, row], weights[source, row])
        for row in range(count):
            agreement[row] = total[label, row] if total[label, row] > agreement[row] else agreement[row]
        for row in range(count):
            total[label, row] += log_prior[min(row, len(log_prior) - 1), label]
        for row in range(count):
            top[row] = total[label, row] if total[label, row] > top[row] else top[row]
    for source in range(sources):
        if fallible[source]:
            sums[:], predicted[source] = 0.0, 0.0
            for label in range(classes):
                for row in range(count):
                    message = messages[source, label, row]
                    chance = exp(total[label, row] - top[row] - _tempered(message, weights[source, row]))
                    sums[row] += chance
                    predicted[source, row] += chance * exp(message)
            for row in range(count):
                predicted[source, row] /= sums[row]


@inline
def _tempered(message: float, weight: float) -> float:
    return weight * message if weight > 0 else 0.0
