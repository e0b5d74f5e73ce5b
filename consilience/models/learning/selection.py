"""Detect selection bias in the labelled rows, and estimate which rows the labels cover."""

from typing import Any, Final

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize
from scipy.special import chdtrc, expit

from consilience.core.numerics import Booleans, Floats
from consilience.models.constants import NOTABLE_SHARE

#: The significance level of the test for selection bias.
SELECTION_LEVEL: Final = 1e-3
#: The prior standard deviation of each slope in the propensity model, for standardised features. It is wide, because
#: people often select rows by hard thresholds.
PROPENSITY_SD: Final = 4.0
#: A row is fully covered if its chance of being labelled is at least this fraction of the mean chance.
AMPLE_DENSITY: Final = 0.5

# The propensity model is fitted on at most this many labelled rows, and as many unlabelled ones.
_MOST_ROWS = 10_000


def traits(shares: Any, pooled: Any) -> Any:
    """Return the features by which people select rows: the (rows, classes) vote `shares`, and the confidence."""
    xp = array_namespace(shares)
    largest = xp.max(shares, axis=1, keepdims=True)
    return xp.concat([shares, largest, largest * largest, xp.max(pooled, axis=1, keepdims=True)], axis=1)


def looks_chosen(described: Floats, labelled: Booleans, weights: Floats, trained: float = 0.0) -> bool:
    """Test by chi-squared whether the mean `traits` of the labelled rows differ from those of the other rows.

    `trained` is the fraction of sources that were trained on the labels. Their reports on labelled rows are out of
    fold, and so slightly different. That difference must not be mistaken for selection.
    """
    sides = [weights * labelled, weights * ~labelled]
    if not all(side.any() for side in sides):
        return False
    centred = described - np.average(described, axis=0, weights=weights)
    if np.abs(np.subtract(*(side @ centred / side.sum() for side in sides))).max() < trained * NOTABLE_SHARE:
        return False
    variances, axes = np.linalg.eigh((centred.T * weights) @ centred / weights.sum())
    varied = variances > 1e-9
    scores = centred @ (axes[:, varied] / np.sqrt(variances[varied]))
    difference = np.subtract(*(side @ scores / side.sum() for side in sides))
    noise = sum(side @ side / side.sum() ** 2 for side in sides)
    # One outlier in a small sample is no sign of selection, so the most influential row is left out of the test.
    extreme = np.argmax(np.where(sides[0] > 0, scores @ difference, -np.inf))
    difference -= scores[extreme] * weights[extreme] / sides[0].sum()
    return bool(varied.any() and chdtrc(varied.sum(), difference @ difference / noise) < SELECTION_LEVEL)


def fit_propensity(described: Floats, labelled: Booleans, weights: Floats) -> Floats:
    """Fit the chance of being labelled by logistic regression. Return the slopes, the intercept and the mean chance."""
    rate = np.average(labelled, weights=weights)
    steps = [1 + np.count_nonzero(side) // _MOST_ROWS for side in (labelled, ~labelled)]
    rows = np.append(np.flatnonzero(labelled)[:: steps[0]], np.flatnonzero(~labelled)[:: steps[1]])
    counted = weights[rows] * np.where(labelled[rows], *steps)
    centre = np.average(described, axis=0, weights=weights)
    scale = PROPENSITY_SD / (described.std(axis=0) + 1e-6)
    design = np.column_stack([(described[rows] - centre) * scale, np.full(len(rows), PROPENSITY_SD**2)])
    offset = np.log(rate / (1 - rate))

    def loss(x: Floats) -> tuple[float, Floats]:
        logits = offset + design @ x
        value = counted @ (np.logaddexp(0, logits) - labelled[rows] * logits)
        return value + x @ x / 2, (counted * (expit(logits) - labelled[rows])) @ design + x

    x = minimize(loss, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B").x
    slopes = x[:-1] * scale
    return np.append(slopes, [offset + x[-1] * PROPENSITY_SD**2 - centre @ slopes, rate])


def coverage(propensity: Any, described: Any) -> Any:
    """Return how well the labels cover each row, from 0 to 1, as a (rows, 1) array."""
    xp = array_namespace(described)
    logits = xp.sum(described * propensity[:-2], axis=1, keepdims=True) + propensity[-2]
    chance = 1 / (1 + xp.exp(-xp.clip(logits, -50.0, 50.0)))
    return xp.clip(chance / (AMPLE_DENSITY * propensity[-1]), 0.0, 1.0)
