"""The significance test by which an optional part of a model is accepted on held-out rows."""

import numpy as np

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import CLEAR_GAIN


def wins(
    gains: Array,
    weights: Floats,
    bar: float | None = None,
    *,
    margin: float = 0.0,
    blocks: Integers | None = None,
    baseline_error: float = 0.0,
) -> bool:
    """Tell whether the weighted mean of the rows' `gains` exceeds `bar` standard errors, and also any `margin`.

    With `blocks`, the standard error is clustered by block. `baseline_error` is the standard error of the baseline that
    the gains were measured against, if that was estimated on other rows.
    """
    if not weights.any():
        return False
    mean = np.average(gains, weights=weights)
    deviations = weights * (gains - mean) / weights.sum()
    error = np.hypot(np.linalg.norm(deviations if blocks is None else np.bincount(blocks, deviations)), baseline_error)
    return bool(mean > (CLEAR_GAIN if bar is None else bar) * max(error, 1e-9) and (not margin or mean > margin))
