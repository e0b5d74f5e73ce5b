"""Put arrays of labels into xarray unchanged."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex

from consilience.core.numerics import Array


class _DuckArray(np.ndarray):
    """A view that xarray wraps unchanged, because it treats any subclass of ndarray as a duck array."""


def coordinates_of(labels: Mapping[str, Any]) -> xr.Coordinates:
    """Make coordinates with ready-built indexes, which saves xarray from building and aligning them."""
    indexes: dict[Hashable, PandasIndex] = {}
    for name, own in labels.items():
        own = own.rename(name) if isinstance(own, pd.Index) else np.asarray(own)
        indexes[name] = PandasIndex(own, name, own.dtype if own.dtype.kind in "US" else None)
    return xr.Coordinates({name: index.create_variables()[name] for name, index in indexes.items()}, indexes)


def labels_variable(dimensions: str | tuple[Hashable, ...], labels: Array) -> xr.Variable:
    """Wrap labels without copying or inspecting them.

    Given a plain array of objects, xarray would infer a type from every element, and could turn None into NaN.

    >>> labels_variable("sample", np.array(["oak", None])).values.tolist()
    ['oak', None]
    """
    return xr.Variable(dimensions, labels.view(_DuckArray)).as_numpy()
