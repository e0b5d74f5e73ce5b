"""Put arrays of labels into xarray unchanged."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from consilience.core.numerics import Array


class _DuckArray(np.ndarray):
    """xarray wraps a duck array as it is, and takes any subclass of ndarray for one."""


def labels_variable(dimensions: str | tuple[Hashable, ...], labels: Array) -> xr.Variable:
    """Wrap labels without copying or inspecting them.

    Given a plain array of objects, xarray would infer a type from every element, and could turn None into NaN.

    >>> labels_variable("sample", np.array(["oak", None])).values.tolist()
    ['oak', None]
    """
    return xr.Variable(dimensions, labels.view(_DuckArray)).as_numpy()
