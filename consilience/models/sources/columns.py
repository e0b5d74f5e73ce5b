"""Match the columns of a classifier's scores to classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like
from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import listing


def class_named(field: Any, classes: Array) -> Any:
    """Return a column's name in the type of the classes: the header "camera.3" names the integer 3."""
    text = str(field)
    if len(classes) == 0:
        return field
    if classes.dtype.kind == "b":
        return {"True": True, "1": True, "False": False, "0": False}.get(text, field)
    if classes.dtype.kind in "fiu":
        whole = text.removesuffix(".0")
        return int(whole) if whole.removeprefix("-").isdecimal() else field
    return next((label for label in classes if str(label) == text), text) if not isinstance(classes[0], str) else text


def named_classes(readings: Readings, classes: Array) -> list[Any] | None:
    """Return the class that each column names, or None if the columns are unnamed or only numbered 0, 1, 2..."""
    if readings.fields is None:
        return None
    named = [class_named(field, classes) for field in readings.fields]
    numbered = [str(field) for field in readings.fields] == [str(position) for position in range(len(classes))]
    return None if numbered and set(named) != set(classes.tolist()) else named


def class_positions(readings: Readings, classes: Array, unnamed: Sequence[int] | Integers) -> Integers:
    """Return the position in `classes` of each column. Columns without names stand for the classes at `unnamed`."""
    named = named_classes(readings, classes)
    width = 1 if readings.values.ndim == 1 else readings.values.shape[1]
    if width == 1:
        readings.refuse(
            "has one value a row, but Scores needs one column per class. For a detector's single score, name its class "
            "with Scores(positive=...); for a vote, use Category()."
        )
    if named is None:
        if width != len(unnamed):
            readings.refuse(
                f"has {width} columns without names, but {len(unnamed)} were expected: {listing(classes[unnamed])}. "
                "Give a DataFrame whose columns are the classes."
            )
        return np.asarray(unnamed)
    positions = {label: position for position, label in enumerate(classes.tolist())}
    if foreign := [label for label in named if label not in positions]:
        readings.refuse(
            f"has scores for {listing(foreign)}, but the classes are {listing(classes)}. Rename the columns."
        )
    if len(set(named)) < len(named):
        readings.refuse(f"has the columns {listing(named)}, which repeat a class. Keep one column per class.")
    return np.array([positions[label] for label in named])


def column_of_each(known: Integers, classes: int) -> Integers:
    """Return the column of each class, given the class of each column. A class without one gets `len(known)`."""
    columns = np.full(classes, len(known))
    columns[known] = np.arange(len(known))
    return columns


def for_all_classes(ratios: Any, columns: Integers, width: int, prior: Floats | None = None) -> Any:
    """Spread likelihood ratios from columns to classes. A class without a column gets their `prior` mean, or 1.

    The number of columns is passed as `width`, because an array that is being exported may not know its shape.
    """
    if np.array_equal(columns, np.arange(width)):
        return ratios
    xp = array_namespace(ratios)
    neutral = xp.ones_like(ratios[:, :1]) if prior is None else ratios @ like(ratios, prior[:, None])
    return xp.take(xp.concat([ratios, neutral], axis=1), like(ratios, columns), axis=1)
