"""The first rows of a fusion that was started by `partial_fit`. Bins and classifiers need more than a few rows."""

from dataclasses import dataclass
from typing import Any, Final, Self

import numpy as np
import pandas as pd

from consilience.core.batch import Batch
from consilience.core.numerics import Array
from consilience.models.data.inputs import table
from consilience.models.data.labels import read_labels
from consilience.models.model import FittedModel

#: Until it has seen this many rows, such a fusion keeps them in memory, and each update refits it on all of them.
FIRST_ROWS: Final = 100


@dataclass(frozen=True)
class FirstRows:
    """The readings and the labels seen so far."""

    X: pd.DataFrame
    y: Array

    @classmethod
    def of(cls, model: FittedModel, batch: Batch, y: Any) -> Self | None:
        """Return None if there are enough rows already, or if all sources learn from counts and need no refit."""
        is_fitted = any(source.ordered or source.needs_labels for source in model.sources.values())
        if batch.rows >= FIRST_ROWS or not is_fitted or any(source.needs_others for source in model.sources.values()):
            return None
        return cls(table(batch).reset_index(drop=True), read_labels(y, batch).values)

    def joined(self, batch: Batch, y: Any) -> Self | None:
        """Return these rows with the batch appended, or None if the batch has different columns."""
        more = table(batch)
        if set(more.columns) != set(self.X.columns):
            return None
        return type(self)(pd.concat([self.X, more], ignore_index=True), np.append(self.y, read_labels(y, batch).values))
