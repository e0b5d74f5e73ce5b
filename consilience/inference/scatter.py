"""The steps of a robust estimate of location and scatter, from readings with missing values."""

from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats
from consilience.inference.student import Marginals, blocks_of


def centre_and_scale(values: Floats) -> tuple[Floats, Floats]:
    """Return each column's median and a robust scale, which is 0 for a constant column."""
    centre, scale = np.zeros((2, values.shape[1]))
    for at, column in enumerate(values.T):
        if len(column := np.sort(column[np.isfinite(column)])):
            centre[at] = (column[len(column) // 2] + column[(len(column) - 1) // 2]) / 2
            apart = np.sort(np.abs(column[column != centre[at]] - centre[at]))
            # Three quarters of normal readings lie within 1.15 standard deviations.
            scale[at] = apart[3 * (len(apart) - 1) // 4] / 1.15 if len(apart) else 0
    return centre, scale


def huber_weights(distance: Floats, columns: Array, inlying: float) -> Floats:
    """Return Huber weights for rows with a squared Mahalanobis `distance` in a number of `columns`.

    The fraction `inlying` of the distinct distances gets full weight. Student-t weights would instead make the scatter
    collapse onto tied rows, such as the forecasts for days without rain.
    """
    distance = np.abs(distance) / np.maximum(columns, 1) + 1e-12
    distinct = np.unique(distance.astype(np.float32))
    return np.minimum(distinct[int(inlying * len(distinct))] / distance, 1)


class Expected(NamedTuple):
    """The result of an E-step.

    `filled` has each missing value replaced by its conditional mean, `distance` is each row's squared Mahalanobis
    distance, and `missing_covariance` is the weighted mean of the missing values' conditional covariance.
    """

    filled: Floats
    distance: Floats
    missing_covariance: Floats

    @classmethod
    def of(cls, centred: Floats, present: Booleans, weights: Floats, scatter: Floats) -> "Expected":
        """Run the E-step on (rows, columns) readings, which may hold any finite value where not `present`."""
        precision, pulled, mean = np.linalg.inv(scatter), np.empty_like(centred), np.zeros_like(scatter)
        for rows in blocks_of(present):
            marginals = Marginals.of(precision, present[rows])
            pulled[rows] = marginals.times(marginals.precision, centred[rows])
            pattern = marginals.pattern
            shares = weights[rows].sum(keepdims=True) if pattern is None else np.bincount(pattern, weights[rows])
            mean += np.tensordot(shares / weights.sum(), marginals.precision, 1)
        distance = np.einsum("rc,rc->r", centred, pulled)
        if present.all():
            return cls(centred, distance, np.zeros_like(scatter))
        missing_covariance = scatter - scatter @ mean @ scatter
        return cls(
            np.where(present, centred, pulled @ scatter), distance, (missing_covariance + missing_covariance.T) / 2
        )
