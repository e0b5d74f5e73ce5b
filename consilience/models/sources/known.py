"""Read a source's confusion counts from elsewhere, which the user gives as its prior."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.wording import listing, require_known


def is_table(pseudo_count: Any) -> bool:
    return not (pseudo_count is None or isinstance(pseudo_count, Real))


def read_known(table: Any, classes: Sequence[Any], answers: Sequence[Any], subject: str) -> pd.DataFrame:
    """Return counts with a row for each class, and a column for each answer.

    A DataFrame or a nested mapping names its own rows and columns. An array follows `classes` and `answers`.
    """
    subject = f"The pseudo_count of {subject}"
    mend = "Give counts with a row a true class and a column an answer."
    try:
        named = pd.DataFrame.from_dict(dict(table), orient="index") if isinstance(table, Mapping) else table
        values = np.asarray(named, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{subject} is no table of numbers. {mend}") from None
    if not isinstance(named, pd.DataFrame) or all(axis.identical(pd.RangeIndex(len(axis))) for axis in named.axes):
        if values.shape != (len(classes), len(answers)):
            raise ValueError(f"{subject} has the shape {values.shape}, but the classes are {listing(classes)}. {mend}")
        named = pd.DataFrame(values, list(classes), list(answers))
    require_known(named.index, classes, noun="class", where=subject)
    if (values < 0).any() or np.isinf(values).any() or named.index.has_duplicates or named.columns.has_duplicates:
        raise ValueError(f"{subject} has a count that is negative or infinite, or a name twice. {mend}")
    return named.reindex(list(classes)).astype(float).fillna(0)
