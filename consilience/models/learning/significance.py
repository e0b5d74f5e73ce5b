"""The one test of whether something wins on held-out rows."""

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
    """Tell whether the weighted mean of the rows' `gains` is above `bar` standard errors, and above any `margin`.

    Rows of one of the `blocks` gain and lose together. `baseline_error` is the standard error of what the gains were
    measured against, if that came from other rows.
    """
    if not weights.any():
        return False
    mean = np.average(gains, weights=weights)
    deviations = weights * (gains - mean) / weights.sum()
    error = np.hypot(np.linalg.norm(deviations if blocks is None else np.bincount(blocks, deviations)), baseline_error)
    return bool(mean > (CLEAR_GAIN if bar is None else bar) * max(error, 1e-9) and (not margin or mean > margin))
