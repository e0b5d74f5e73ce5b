"""Read the arguments of `fit` that have one value per row."""

from typing import Any

import numpy as np

from consilience.core.batch import Batch, column_of
from consilience.core.numerics import Floats
from consilience.core.readings import Ledger, Readings


def per_row(values: Any, name: str, batch: Batch, *, complete: bool = True) -> Readings:
    """Align an argument of `fit`, such as `y`, with the rows of the batch."""
    column = batch.match(column_of(values, name), name, complete=complete)
    values = column.read(slice(0, batch.rows))
    if values.ndim > 1:
        if values.shape[1] != 1:
            raise ValueError(f"{name} has {values.shape[1]} columns, but y should be a 1d array. Give one value a row.")
        from sklearn.utils.validation import column_or_1d

        values = column_or_1d(values, warn=True)
    return Readings(name, values, None, Ledger("Argument", batch.ledger.index))


def read_weights(sample_weight: Any, batch: Batch) -> Floats:
    if sample_weight is None:
        return np.ones(batch.rows)
    readings = per_row(sample_weight, "sample_weight", batch)
    weights = readings.numbers()[:, 0]
    readings.reject(~(np.isfinite(weights) & (weights >= 0)), "A weight must be finite and not negative.")
    if not weights.any():
        readings.refuse("is zero in every row. Give at least one non-zero weight.")
    return weights
