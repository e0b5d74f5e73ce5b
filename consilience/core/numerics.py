"""The types of arrays, the codes of missing and unknown states, and the logarithm of 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]
Array = NDArray[Any]

# The code of a state that was not observed.
MISSING = -1
# The code of a value that is not one of the states.
UNKNOWN = MISSING - 1
# A maximum of logarithms starts from this. It is finite, so that subtracting it from log 0 makes no NaN.
LOWEST_LOG = -1e308


def log_of(values: Floats) -> Floats:
    """Take the logarithm of an array in which zeros are expected."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def draw_columns(chances: Floats, rng: np.random.Generator) -> Integers:
    """Draw one column in each row, in proportion to the (rows, columns) `chances`."""
    cumulative = chances.cumsum(axis=1)
    return (cumulative > rng.random((len(chances), 1)) * cumulative[:, -1:]).argmax(axis=1)
