"""Apply a fitted fusion to Dask collections."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.extras import needing
from consilience.models.crowds.roster import crowd_names
from consilience.models.data.inputs import group_headers
from consilience.models.fusion import Fusion

if TYPE_CHECKING:
    import dask.dataframe as dd


def infer_lazily(fusion: Fusion, X: "xr.Dataset | dd.DataFrame") -> "xr.Dataset | dd.DataFrame":
    """Return `fusion.infer(X)` for chunked data as a lazy Dask computation. This needs the `dask` extra.

    Input for a `Crowd` source is refused, because the answers on one item may lie in several chunks.

    Parameters
    ----------
    fusion : BayesFusion or BeliefFusion
        A fitted fusion.
    X : xarray.Dataset or dask.dataframe.DataFrame
        The readings. A Dataset must be chunked along `sample`.

    Returns
    -------
    xarray.Dataset or dask.dataframe.DataFrame
        For a Dataset, the result of `infer`, in the same chunks. For a DataFrame, the columns `decision`, `entropy`,
        `conflict`, `probability.<label>` and `fault.<source>`.
    """
    with needing("dask"):
        import dask.array
    if hasattr(X, "map_partitions"):
        _refuse_crowds(fusion, X.columns)
        return X.map_partitions(partial(_frame, fusion), meta=_frame(fusion, X._meta))
    if not isinstance(X, xr.Dataset) or "sample" not in X.chunksizes:
        raise TypeError(
            "Give a Dask DataFrame, or a Dataset that is chunked along 'sample'. For any other X, use infer."
        )
    _refuse_crowds(fusion, pd.Index(list(X.data_vars)))
    X = X.chunk({name: -1 for name in X.dims if name != "sample"})
    X = X if "sample" in X.indexes else X.assign_coords(sample=range(X.sizes["sample"]))
    empty = fusion.infer(X.isel(sample=slice(0)).compute())
    variables = {}
    for name, own in empty.items():
        shape, chunks = (X.sizes["sample"], *own.shape[1:]), (X.chunksizes["sample"], *own.shape[1:])
        variables[name] = own.dims, dask.array.empty(shape, chunks=chunks, dtype=own.dtype)
    coordinates = {"sample": X["sample"], "source": empty["source"], "label": empty["label"]}
    template = xr.Dataset(variables, coordinates, empty.attrs)
    return xr.map_blocks(partial(type(fusion).infer, fusion), X, template=template)


def _refuse_crowds(fusion: Fusion, headers: pd.Index) -> None:
    crowds = crowd_names(fusion.sources_)
    others = [name for name in fusion.sources_ if name not in crowds]
    if crowds and group_headers(headers, others).keys() - set(others):
        raise ValueError(
            f"Source {crowds[0]!r} is a Crowd, whose answers on one item may lie in several of Dask's chunks. "
            "Call infer on the computed table, or on parts of it that each hold all the answers on their items."
        )


def _frame(fusion: Fusion, part: pd.DataFrame) -> pd.DataFrame:
    # The index of a Dask DataFrame often has duplicates, which `infer` could not align.
    result = fusion.infer(_with_objects(fusion, part.reset_index(drop=True)))
    columns = {name: result[name].to_numpy() for name in ("decision", "entropy", "conflict")}
    for name, across in [("probability", "label"), ("fault", "source")]:
        columns |= {
            f"{name}.{key}": own for key, own in zip(result.indexes[across], result[name].to_numpy().T, strict=True)
        }
    # The dtype is taken from the classes and not from these rows, so that all partitions agree.
    classes = pd.Index(result.indexes["label"].tolist(), tupleize_cols=False)
    dtype = "string" if classes.inferred_type == "string" else classes.dtype
    return pd.DataFrame(columns, part.index).astype({"decision": dtype})


def _with_objects(fusion: Fusion, part: pd.DataFrame) -> pd.DataFrame:
    """Undo Dask's conversion of object columns to strings, for sources that were fitted on other types."""
    for name, fields in group_headers(part.columns, list(fusion.sources_)).items():
        for field, position in fields.items():
            if name in fusion.sources_ and isinstance(part.dtypes.iloc[position], pd.StringDtype):
                known = fusion.sources_[name].example_values(field)
                if not all(isinstance(value, str) for value in known):
                    part.isetitem(position, _objects(part.iloc[:, position], known))
    return part


def _objects(column: pd.Series, known: Sequence[Any]) -> pd.Series:
    """Parse each string as the `known` value that prints that way, or else as a Boolean or a number."""
    by_text = {str(value): value for value in known}
    if len(by_text) < len(known):
        raise ValueError(
            f"Dask holds the column {column.name!r} as text, in which some of its values look alike. Make the "
            "DataFrame within dask.config.set({'dataframe.convert-string': False})."
        )
    by_text = {"True": True, "False": False} | by_text
    codes, texts = pd.factorize(column)
    values = [by_text[text] if text in by_text else _number_or_text(text) for text in texts]
    # A missing value has the code -1.
    return pd.Series(np.fromiter([*values, None], object)[codes], column.index, object)


def _number_or_text(text: str) -> int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
