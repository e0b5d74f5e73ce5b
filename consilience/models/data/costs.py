"""Read the cost of each kind of mistake."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.wording import require_known


def cost_matrix(cost: Any, labels: list[Any]) -> Floats:
    """Return the (true, decided) cost matrix. `decide` lists the forms that `cost` may take."""
    matrix = 1 - np.eye(len(labels))
    cost = cost.to_pandas() if isinstance(cost, xr.DataArray) else cost
    cost = cost.to_dict(orient="index") if isinstance(cost, pd.DataFrame) else cost
    if isinstance(cost, Mapping | pd.Series):
        for key, value in cost.items():
            if isinstance(key, tuple):
                true = key[0]
                row = {key[1]: value}
            else:
                true = key
                row = dict(value) if isinstance(value, Mapping) else {o: value for o in labels if o != key}
            require_known([true, *row], labels, noun="class", where="cost")
            matrix[labels.index(true), [labels.index(decided) for decided in row]] = list(row.values())
    elif cost is not None:
        if np.shape(cost) != matrix.shape:
            raise ValueError(f"cost has the shape {np.shape(cost)}. Give {matrix.shape}: true label by decided label.")
        matrix = np.asarray(cost, dtype=float)
    if not np.isfinite(matrix).all():
        true, decided = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(f"The cost of deciding {labels[decided]!r} for {labels[true]!r} is not finite. Give a number.")
    return matrix
