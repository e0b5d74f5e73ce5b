"""Read the labels, the classes and the groups."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.arguments import per_row
from consilience.core.batch import Batch, as_array
from consilience.core.numerics import MISSING, Array, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import listing


def read_labels(y: Any, batch: Batch) -> Readings:
    """Align the labels with the batch. None or NaN marks a row without a label."""
    if batch.rows == 0:
        raise ValueError("X has 0 rows. Give at least one.")
    return per_row(pd.Series(None, batch.index, object) if y is None else y, "y", batch, complete=False)


def sorted_classes(classes: Any) -> Array:
    return read_classes(Readings("classes", as_array(list(classes), "classes"), None, Ledger("Argument", None)))


def read_groups(groups: Any, batch: Batch) -> Integers | None:
    if groups is None:
        return None
    readings = per_row(groups, "groups", batch)
    readings.reject(~readings.present(), "Give every row a group; a row on its own can have a new one.")
    codes, distinct = pd.factorize(readings.values)
    if len(distinct) < 2:
        readings.refuse("holds one group only, so no group can be held out. Leave it out, or give finer groups.")
    return codes


def read_classes(y: Readings) -> Array:
    """Return the sorted classes that occur in the labels, in the labels' own type."""
    given = y.values[y.present()]
    distinct = pd.unique(given)
    if all(isinstance(value, Real) for value in distinct) and given.dtype.kind in "fO":
        numbers = y.numbers()[:, 0]
        y.reject(
            y.present() & ~(np.isfinite(numbers) & (numbers == np.round(numbers))),
            "Unknown label type: continuous. A fusion needs classes; bin the target, for example with pandas.cut.",
        )
        distinct = np.array(distinct.tolist())
    try:
        return np.sort(distinct if distinct.dtype.kind in "fiub" else distinct.astype(given.dtype))
    except TypeError:
        y.refuse(f"mixes labels of different types ({listing(distinct)}). Make them all strings or all integers.")


def encode_labels(y: Readings, classes: Array) -> Integers:
    labels = pd.Index(classes, dtype=object).get_indexer(y.values.astype(object))
    y.reject((labels == MISSING) & y.present(), f"The classes are {listing(classes)}. Use one of those.")
    return labels
