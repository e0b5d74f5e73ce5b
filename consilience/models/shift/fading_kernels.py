"""Numba implementations of the two steps of `fading.py`, for long batches with many classes."""

import numpy as np

from consilience.core.kernels import dot, exp, kernel, largest, log, total_of
from consilience.core.numerics import Floats
from consilience.models.trust.kernels import BLAS_WORK

_SMALLEST = np.finfo(float).smallest_normal


@kernel
def mean_and_distance(
    probabilities: Floats, presence: Floats, means: Floats, precisions: Floats, offset: float, sharpness: float
) -> tuple[Floats, Floats]:
    """Return the sources' (rows, classes) geometric mean, and each row's distance from the nearest class.

    The rows are taken in blocks, so that the intermediate arrays stay in the processor's cache.
    """
    sources, rows, classes = probabilities.shape
    transposed, norms = np.empty(means.shape), np.empty((sources, classes))
    for source in range(sources):
        for label in range(classes):
            norms[source, label] = dot(means[source, label], means[source, label])
            for column in range(classes):
                transposed[source, column, label] = means[source, label, column]
    mean, distance = np.zeros((rows, classes)), np.empty(rows)
    block = max(1, BLAS_WORK // classes**2)
    for first in range(0, rows, block):
        count = min(block, rows - first)
        logs, present = np.empty((count, classes)), np.zeros(count)
        total, farthest = np.zeros((count, classes)), np.zeros((count, classes))
        for source in range(sources):
            given, flat = probabilities[source, first : first + count].ravel(), logs.ravel()
            for at in range(len(flat)):
                flat[at] = log(given[at] + offset)
            for row in range(count):
                centre, weight = total_of(logs[row]) / classes, presence[source, first + row]
                present[row] += weight
                for label in range(classes):
                    logs[row, label] -= centre
                for label in range(classes):
                    mean[first + row, label] += weight * logs[row, label]
            cross = logs @ transposed[source]
            for row in range(count):
                norm, weight = dot(logs[row], logs[row]), precisions[source] * presence[source, first + row]
                for label in range(classes):
                    square = weight * (norm - 2 * cross[row, label] + norms[source, label])
                    total[row, label] += square
                    farthest[row, label] = square if square > farthest[row, label] else farthest[row, label]
        for row in range(count):
            for label in range(classes):
                total[row, label] = farthest[row, label] - total[row, label]
            distance[first + row] = max(-largest(total[row]), 0.0) / max(present[row] - 1, 1.0)
            values, power = mean[first + row], sharpness / max(present[row], 1.0)
            for label in range(classes):
                values[label] = exp(power * values[label])
            scale = 1 / total_of(values)
            for label in range(classes):
                values[label] *= scale
    return mean, distance


@kernel
def log_ratio(logits: Floats, mean: Floats, fused_weight: Floats, mean_weight: Floats, least_log: float) -> Floats:
    """Return the log ratio of the shrunk posterior to the fused one, which is the softmax of the `logits`."""
    rows, classes = logits.shape
    message, odds = np.empty((rows, classes)), np.empty(classes)
    for row in range(rows):
        peak = largest(logits[row])
        for label in range(classes):
            odds[label] = exp(logits[row, label] - peak)
        total = total_of(odds)
        log_total, scale, weight = log(total), fused_weight[row] / total, mean_weight[row]
        for label in range(classes):
            shrunk = scale * odds[label] + weight * mean[row, label]
            message[row, label] = log(max(shrunk, _SMALLEST)) - max(logits[row, label] - peak - log_total, least_log)
    return message
