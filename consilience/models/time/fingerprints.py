"""Hash each reading to an integer, its mark, so that an exact repeat is recognised even in a later call."""

from functools import cache

import numpy as np
import pandas as pd

from consilience.core.batch import Batch
from consilience.core.numerics import Array, Integers
from consilience.models.sources.base import Source
from consilience.models.trust.reports import Report

_HALF = np.uint64(32)


def fingerprints(source: Source, report: Report, batch: Batch, name: str, rows: slice) -> Integers:
    """Return equal integers for equal readings in some `rows`. The value for a missing reading is arbitrary."""
    if source.exact_states:
        return np.asarray(report.values)
    readings = batch.readings(name, rows)
    values = readings.values
    if values.dtype.kind not in "fiub":
        try:
            values = np.where(pd.isna(values), np.nan, values.astype(object)).astype(np.float64)
        except (TypeError, ValueError):
            return readings.hashes().view(np.int64)
    # Adding 0 makes a copy in which -0 is 0.
    numbers = np.add(values, 0.0, dtype=np.float64, order="C")
    if numbers.size == len(numbers):
        return numbers.reshape(-1).view(np.int64)
    # NaN has many bit patterns, and all must hash alike.
    numbers[np.isnan(numbers)] = np.nan
    bits = numbers.view(np.uint64)
    return ((bits ^ (bits >> _HALF)) @ _multipliers(bits.shape[1])).view(np.int64)


@cache
def _multipliers(fields: int) -> Array:
    """Return the hash's odd multipliers. They must never change, since a saved stream holds marks."""
    return np.cumprod(np.full(fields, 0x9E3779B97F4A7C15, dtype=np.uint64))
