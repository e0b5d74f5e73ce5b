"""The table of each source: how likely each of its reports is under each class."""

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.training import Training


def is_present(reports: Array) -> Booleans:
    return reports >= 0 if reports.ndim == 1 else ~np.isnan(reports[:, 0])


def count(codes: Integers, states: int, training: Training) -> Floats:
    """Weigh the labelled rows in each (class, state) cell."""
    rows = (codes >= 0) & training.labelled
    cells = training.labels[rows] * states + codes[rows]
    return np.bincount(cells, training.weights[rows], len(training.classes) * states).reshape(-1, states).astype(float)


def frequencies(counts: Floats, pseudo_count: float) -> Floats:
    """Normalise each class's counts. A class in which the source was never heard gets the pooled frequencies."""
    pooled = counts.sum(axis=0) if counts.any() else np.ones(counts.shape[1])
    table = np.where(counts.any(axis=1, keepdims=True), counts, pooled) + pseudo_count
    return table / table.sum(axis=1, keepdims=True)


def held_out_likelihoods(codes: Integers, counts: Floats, pseudo_count: float, training: Training) -> Floats:
    """Return the likelihood of each class in each row, from a table counted without that row. NaN is missing."""
    likelihoods = frequencies(counts, pseudo_count).T[codes]
    rows = np.flatnonzero((codes >= 0) & training.labelled)
    label, own = training.labels[rows], np.minimum(training.weights[rows], 1)
    cell = counts[label, codes[rows]] - own + pseudo_count
    total = counts.sum(axis=1)[label] - own + pseudo_count * counts.shape[1]
    likelihoods[rows, label] = np.divide(cell, total, out=np.zeros(len(rows)), where=total > 0)
    likelihoods[codes < 0] = np.nan
    return likelihoods


def with_faults(table: Floats, fault_rate: float, mix: Floats) -> Floats:
    """With probability `fault_rate`, the report is that of a random row, whose class is drawn from `mix`."""
    return (1 - fault_rate) * table + fault_rate * (mix @ table)
