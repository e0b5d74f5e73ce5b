"""Sources that know the class too well, as a column does that was filled in afterwards."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from consilience.core.numerics import Array, Integers
from consilience.core.readings import Readings
from consilience.core.wording import show

# A leak leaves at most this share of the mistakes of naming the commonest class, which must number at least so many.
_LEFT, _ENOUGH_MISTAKES = 0.02, 8
# So many rows of a rare class, flagged with no false alarm, are suspicious too. The tail of a number may be that pure.
_FLAWLESS_CATCHES = 20


def leak_in(readings: Readings, decision: Integers, truth: Integers, rare: Integers, classes: Array) -> str | None:
    """Say how a source gives the class away, if it does. `decision` is what it says alone on held-out rows."""
    present = readings.present()
    right = decision == truth
    if present.any() and readings.values.ndim == 1 and readings.values.dtype.kind in "fiu":
        right[present] = max(right[present], _by_cuts(readings.values[present], truth[present]), key=np.sum)
    if 2 * present.sum() >= len(truth) and _is_too_few((~right[present]).sum(), truth[present]):
        return f"by itself it gives the class in {right[present].sum():,} of {present.sum():,} rows"
    if _is_too_few(_plain_mistakes(truth[present]) + _plain_mistakes(truth[~present]), truth):
        return "whether it is filled in at all gives the class away"
    is_flag = readings.values.ndim == 1 and len(pd.unique(readings.values[present])) <= 2
    for label in rare if is_flag else ():
        if (named := decision == label).sum() >= _FLAWLESS_CATCHES and (truth[named] == label).all():
            return f"by itself it finds {named.sum():,} rows of class {show(classes[label])} with no false alarm"
    return None


def _plain_mistakes(truth: Integers) -> int:
    return int(len(truth) - np.bincount(truth, minlength=1).max())


def _is_too_few(mistakes: int, truth: Integers) -> bool:
    plain = _plain_mistakes(truth)
    return plain >= _ENOUGH_MISTAKES and mistakes <= _LEFT * plain


def _by_cuts(values: Array, truth: Integers) -> Array:
    """Mark the rows that one interval a class gets right, as it does all if the labels were cut from these numbers."""
    classes = len(np.unique(truth))
    if classes < 2 or len(truth) < 10 * classes:
        return np.zeros(len(truth), dtype=bool)
    ranks = np.unique_inverse(values)[1][:, None]
    return DecisionTreeClassifier(max_leaf_nodes=classes, random_state=0).fit(ranks, truth).predict(ranks) == truth
