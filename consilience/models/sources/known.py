"""Read a table of confusion counts, known from elsewhere, that the user gives as a source's `pseudo_count`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from consilience.core.wording import listing, require_known

PseudoCount: TypeAlias = "float | pd.DataFrame | Mapping[Any, Mapping[Any, float]] | ArrayLike | None"


def is_table(pseudo_count: Any) -> bool:
    return not (pseudo_count is None or isinstance(pseudo_count, Real))


def read_known(table: Any, classes: Sequence[Any], answers: Sequence[Any], subject: str) -> pd.DataFrame:
    """Return counts with a row for each class, and a column for each answer.

    A DataFrame or a nested mapping names its own rows and columns. An array follows `classes` and `answers`.
    """
    subject = f"The pseudo_count of {subject}"
    mend = "Give counts with a row for each true class and a column for each answer."
    try:
        named = pd.DataFrame.from_dict(dict(table), orient="index") if isinstance(table, Mapping) else table
        values = np.asarray(named, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{subject} is not a table of numbers. {mend}") from None
    if not isinstance(named, pd.DataFrame) or all(axis.identical(pd.RangeIndex(len(axis))) for axis in named.axes):
        if values.shape != (len(classes), len(answers)):
            raise ValueError(f"{subject} has the shape {values.shape}, but the classes are {listing(classes)}. {mend}")
        named = pd.DataFrame(values, list(classes), list(answers))
    require_known(named.index, classes, noun="class", where=subject)
    if (values < 0).any() or np.isinf(values).any() or named.index.has_duplicates or named.columns.has_duplicates:
        raise ValueError(f"{subject} has a count that is negative or infinite, or a name twice. {mend}")
    return named.reindex(list(classes)).astype(float).fillna(0)
