"""Detect target leakage: sources that predict the class too well, such as a column that was filled in afterwards."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from consilience.core.numerics import Array, Integers
from consilience.core.readings import Readings
from consilience.core.wording import show

# A leak leaves at most this fraction of the majority classifier's errors, of which there must be at least this many.
_LEFT, _ENOUGH_MISTAKES = 0.02, 8
# A binary flag is also suspicious if it marks this many rows of a rare class with no false positive. Numeric sources
# are exempt, because the tail of an honest measurement can be that pure.
_FLAWLESS_CATCHES = 20


def leak_in(readings: Readings, decision: Integers, truth: Integers, rare: Integers, classes: Array) -> str | None:
    """Describe how a source reveals the class, or return None. `decision` is its own out-of-fold prediction."""
    present = readings.present()
    right = decision == truth
    if present.any() and readings.values.ndim == 1 and readings.values.dtype.kind in "fiu":
        right[present] = max(right[present], _right_by_thresholds(readings.values[present], truth[present]), key=np.sum)
    if 2 * present.sum() >= len(truth) and _is_too_few((~right[present]).sum(), truth[present]):
        return f"by itself it gives the class in {right[present].sum():,} of {present.sum():,} rows"
    if _is_too_few(_majority_errors(truth[present]) + _majority_errors(truth[~present]), truth):
        return "whether it is filled in at all gives the class away"
    is_flag = readings.values.ndim == 1 and len(pd.unique(readings.values[present])) <= 2
    for label in rare if is_flag else ():
        if (named := decision == label).sum() >= _FLAWLESS_CATCHES and (truth[named] == label).all():
            return f"by itself it finds {named.sum():,} rows of class {show(classes[label])} with no false alarm"
    return None


def _majority_errors(truth: Integers) -> int:
    return int(len(truth) - np.bincount(truth, minlength=1).max())


def _is_too_few(mistakes: int, truth: Integers) -> bool:
    plain = _majority_errors(truth)
    return plain >= _ENOUGH_MISTAKES and mistakes <= _LEFT * plain


def _right_by_thresholds(values: Array, truth: Integers) -> Array:
    """Mark the rows that one interval per class gets right.

    That is all of them if the labels are bins of the values.
    """
    classes = len(np.unique(truth))
    if classes < 2 or len(truth) < 10 * classes:
        return np.zeros(len(truth), dtype=bool)
    ranks = np.unique_inverse(values)[1][:, None]
    return DecisionTreeClassifier(max_leaf_nodes=classes, random_state=0).fit(ranks, truth).predict(ranks) == truth
