"""Infer the kind of a source that was not declared."""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from consilience.core.numerics import Array, Integers
from consilience.core.readings import Readings
from consilience.models.constants import STRONG_EVIDENCE
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.columns import named_classes
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores

# Integers are categories if there are at most this many distinct ones, and each occurs twice on average. More distinct
# words than this are identifiers, unless each occurs twice on average.
_MOST_CODES = 20
# Integers show a trend if there are this many distinct ones, and a monotone fit explains this fraction of the signal.
_FEWEST_IN_A_TREND, _EXPLAINED_BY_A_TREND = 4, 0.9
# Probabilities printed with two decimals miss 1 by about this much.
_SUM_TOLERANCE = 0.05


def infer_kind(readings: Readings, classes: Array, kinds: Sequence[type[Source]] = ()) -> Source:
    """Infer a source's kind from its readings, unless one of the `kinds` claims them.

    Class probabilities are `Scores`, and other vectors are `Features`. Single values are a `Category` if they are
    words, classes or a few distinct integers, and otherwise a `Measurement`.
    """
    present = readings.present()
    if claimed := [kind for kind in kinds if kind.claims(readings)]:
        return claimed[0]()
    if readings.is_sparse():
        return Features()
    if readings.values.ndim == 2 and readings.values.shape[1] > 1:
        values = readings.numbers()[present]
        named = named_classes(readings, classes)
        if named is None:
            about_classes = values.shape[1] == len(classes) or not len(classes)
        else:
            about_classes = not len(classes) or not set(named).isdisjoint(classes.tolist())
        # Half of the rows suffice, so that `Scores` reports a few bad rows instead of the source becoming `Features`.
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


def reconsidered(source: Source, readings: Readings, classes: Array, labels: Integers) -> Source:
    """Revise the inferred kind of a source of single values, now that the classes and labels are known."""
    if not isinstance(source, Category | Measurement):
        return source
    values, labels = readings.single()[readings.present()], labels[readings.present()]
    distinct = pd.unique(values).tolist()
    others = set(distinct).difference(classes.tolist())
    if not others:
        # A rater with few rows of integers looks like a measurement until the integers turn out to be classes.
        return Category()
    if isinstance(source, Measurement) or 2 * len(others) < len(distinct):
        return source
    if len(others) > _MOST_CODES and 2 * len(others) >= len(values):
        readings.refuse(
            f"has {len(distinct):,} different values in {len(values):,} rows, as an identifier has. Leave it out, or "
            "declare it as Category(), or as Features(classifier) for text."
        )
    is_count = all(isinstance(value, Real) for value in distinct)
    return Measurement() if is_count and _follows_a_trend(values[labels >= 0], labels[labels >= 0]) else source


def _follows_a_trend(values: Array, labels: Integers) -> bool:
    """Return whether the class changes significantly and monotonically with the value, as for a count but no code."""
    distinct, level, sizes = np.unique(values.astype(float), return_inverse=True, return_counts=True)
    if len(distinct) < _FEWEST_IN_A_TREND:
        return False
    # Each class is scored by the mean rank of its values, which orders the classes along the trend.
    scores = pd.Series(level).groupby(labels).transform("mean").to_numpy() - level.mean()
    means = np.bincount(level, scores) / sizes
    monotone = sizes @ isotonic_regression(means, weights=sizes).x ** 2
    by_chance = len(distinct) * scores.var()
    return bool(monotone > max(_EXPLAINED_BY_A_TREND * (sizes @ means**2 - by_chance), STRONG_EVIDENCE * by_chance))


def is_classifier(source: Source) -> bool:
    """Return whether a source is known, before it is fitted, to report likelihoods."""
    return isinstance(source, Scores) or source.needs_labels
