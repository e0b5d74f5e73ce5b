"""Names for what the public functions accept as `X`, `y` and the other arguments.

Wherever an argument has one value for each row, a pandas or xarray object is aligned by its index, and anything else
by position.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from narwhals.typing import IntoDataFrame
    from pgmpy.base import DAG

SourceData: TypeAlias = (
    "Mapping[str, Any] | pd.DataFrame | IntoDataFrame | xr.Dataset | Sequence[Any] | pd.Series | NDArray[Any]"
)
"""The sources' readings, `X`.

This is a mapping from each source's name to an array of shape (rows,) or (rows, fields); a data frame of any library,
with columns `source` or `source.field`; a Dataset; one record or a list of records; or an array of shape
(rows, sources). NaN, None and an absent source all mean a missing reading.
"""

Targets: TypeAlias = "ArrayLike | Sequence[Any] | pd.Series | xr.DataArray"
"""The true class or number of each row, `y`, of shape (rows,). None or NaN marks a row without a label."""

RowValues: TypeAlias = "ArrayLike | Sequence[Any] | pd.Series | xr.DataArray"
"""One value for each row, of shape (rows,), such as `groups`, `sample_weight` or `sequences`."""

Times: TypeAlias = "RowValues | pd.DataFrame"
"""A number, date or duration for each row.

In a DataFrame the first column has the time stamps. A further column, named after a source, is true where that
source's reading was carried forward from an earlier row.
"""

Classes: TypeAlias = "Sequence[Hashable] | NDArray[Any] | Mapping[Any, Any] | pd.DataFrame"
"""The classes in order, or a hierarchy: a nested mapping such as `{family: [species, ...]}`, or a DataFrame with a
column for each level."""

ClassPrior: TypeAlias = 'Literal["learn", "uniform"] | Mapping[Any, float] | ArrayLike | pd.Series'
"""A distribution over the classes: by name, or of shape (classes,) in the order of `classes_`."""

PerSource: TypeAlias = 'Literal["learn"] | float | Mapping[str, float]'
"""One number for all sources, or a mapping from source to number. A source that the mapping omits is learned."""

ExponentsLike: TypeAlias = "float | Mapping[str, ArrayLike] | ArrayLike | pd.DataFrame | xr.DataArray"
"""The tempering exponents `nu` of one call.

This is one number; a mapping from source to a number or to an array of shape (rows,); or an array of shape (sources,)
or (rows, sources).
"""

Costs: TypeAlias = "Mapping[Any, Any] | ArrayLike | pd.DataFrame | xr.DataArray"
"""The cost of each mistake.

This is a mapping whose keys are true classes or (true, decided) pairs, or a matrix of shape (classes, classes) with a
row for each true class.
"""

Structure: TypeAlias = 'DAG | Sequence[tuple[str, str]] | Literal["tan"]'
"""A pgmpy `DiscreteBayesianNetwork` or `DAG`, a list of (parent, child) edges, or "tan" to search for a tree."""

Seed: TypeAlias = int | np.random.RandomState | None
"""A `random_state`, as in scikit-learn."""

FilePath: TypeAlias = str | os.PathLike[str]
"""The path of a file or folder."""
