"""Tell the kind of a source that was not declared."""

import numpy as np
import pandas as pd

from consilience.core.numerics import Array
from consilience.core.readings import Readings
from consilience.models.crowds.long_form import holds_answers
from consilience.models.sources.answer import Answer, has_answers
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.columns import named_classes
from consilience.models.sources.crowd import Crowd
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores

# Whole numbers are categories if there are no more than this many, and each occurs twice on average.
_MOST_CODES = 20
# Probabilities printed with two decimals miss 1 by about this much.
_SUM_TOLERANCE = 0.05


def infer_kind(readings: Readings, classes: Array) -> Source:
    """Probabilities of the classes are `Scores`, an answer and a confidence `Answer`, and other vectors `Features`.

    Single values are a `Category` if they are words, classes or a few whole numbers, and otherwise a `Measurement`.
    """
    present = readings.present()
    if holds_answers(readings):
        return Crowd()
    if has_answers(readings):
        return Answer()
    if readings.is_sparse():
        return Features()
    if readings.values.ndim == 2 and readings.values.shape[1] > 1:
        values, named = readings.numbers()[present], named_classes(readings, classes)
        if named is None:
            about_classes = values.shape[1] == len(classes) or not len(classes)
        else:
            about_classes = not len(classes) or not set(named).isdisjoint(classes.tolist())
        # A few bad rows must be reported as such by Scores, and not quietly make this a vector of features.
        valid = (values >= 0).all(axis=1) & (np.abs(np.nan_to_num(values, posinf=2).sum(axis=1) - 1) <= _SUM_TOLERANCE)
        return Scores() if about_classes and 2 * valid.sum() >= len(valid) else Features()
    values = readings.single()[present]
    distinct = pd.unique(values)
    if values.dtype.kind == "b" or set(distinct.tolist()) <= set(classes.tolist()):
        return Category()
    numbers = np.asarray(pd.to_numeric(distinct.astype(object), errors="coerce"), dtype=float)
    # Likewise, a stray word among numbers is left for Measurement to point out.
    if 2 * np.isnan(numbers).sum() >= len(numbers):
        return Category()
    numbers = numbers[~np.isnan(numbers)]
    few_codes = (numbers == np.round(numbers)).all() and len(distinct) <= min(_MOST_CODES, len(values) / 2)
    return Category() if few_codes else Measurement()
