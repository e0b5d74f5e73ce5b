"""Whether the labelled rows are a random sample of all rows, and if not, which rows they cover."""

from typing import Any, Final

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize
from scipy.special import chdtrc, expit

from consilience.core.numerics import Booleans, Floats
from consilience.models.constants import NOTABLE_SHARE

#: A random sample is taken for a chosen one this often.
SELECTION_LEVEL: Final = 1e-3
#: The prior's standard deviation for the log odds of being labelled, by standard deviation of a trait. It is wide,
#: since people choose rows by sharp rules.
PROPENSITY_SD: Final = 4.0
#: A row is wholly covered where labels are at least this dense, compared with their mean density.
AMPLE_DENSITY: Final = 0.5

# The chance of being labelled is fitted on no more than so many rows of either kind.
_MOST_ROWS = 10_000


def traits(shares: Any, pooled: Any) -> Any:
    """Describe rows by what people choose them for: the (rows, classes) vote `shares`, and how sure the sources are."""
    xp = array_namespace(shares)
    largest = xp.max(shares, axis=1, keepdims=True)
    return xp.concat([shares, largest, largest * largest, xp.max(pooled, axis=1, keepdims=True)], axis=1)


def looks_chosen(described: Floats, labelled: Booleans, weights: Floats, trained: float = 0.0) -> bool:
    """Test by chi-squared whether the labelled rows have other mean `traits` than the rest.

    The share `trained` of the sources learned from the labels. They report on labelled rows out of fold, and so a
    little differently, which must not pass for a choice.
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
    # One odd row in a small sample is no sign of choice, so the test must hold without the row that speaks most for it.
    oddest = np.argmax(np.where(sides[0] > 0, scores @ difference, -np.inf))
    difference -= scores[oddest] * weights[oddest] / sides[0].sum()
    return bool(varied.any() and chdtrc(varied.sum(), difference @ difference / noise) < SELECTION_LEVEL)


def fit_propensity(described: Floats, labelled: Booleans, weights: Floats) -> Floats:
    """Fit the chance of being labelled by logistic regression. Return its slopes, its intercept and its mean."""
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
    """Return the (rows, 1) density of the labels near each row, from 0 to 1."""
    xp = array_namespace(described)
    logits = xp.sum(described * propensity[:-2], axis=1, keepdims=True) + propensity[-2]
    chance = 1 / (1 + xp.exp(-xp.clip(logits, -50.0, 50.0)))
    return xp.clip(chance / (AMPLE_DENSITY * propensity[-1]), 0.0, 1.0)
