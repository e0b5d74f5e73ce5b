"""Map a fitted fusion over data that Dask holds."""

from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from consilience.core.extras import needing
from consilience.models.fusion import Fusion


def infer_lazily(fusion: Fusion, X: Any) -> Any:
    """Return `fusion.infer(X)` for data in chunks, without computing it. Needs the `dask` extra.

    A Dataset that is chunked along `sample` gives the usual result, in the same chunks. A Dask DataFrame gives another,
    with the columns `decision`, `entropy`, `conflict`, `probability.<label>` and `fault.<source>`.
    """
    with needing("dask"):
        import dask.array
    if hasattr(X, "map_partitions"):
        return X.map_partitions(partial(_frame, fusion), meta=_frame(fusion, X._meta))
    if not isinstance(X, xr.Dataset) or "sample" not in X.chunksizes:
        raise TypeError(
            "Give a Dask DataFrame, or a Dataset that is chunked along 'sample'. For any other X, use infer."
        )
    X = X.chunk({name: -1 for name in X.dims if name != "sample"})
    X = X if "sample" in X.indexes else X.assign_coords(sample=range(X.sizes["sample"]))
    empty = fusion.infer(X.isel(sample=slice(0)).compute())
    variables = {
        name: (
            own.dims,
            dask.array.empty(
                (X.sizes["sample"], *own.shape[1:]), chunks=(X.chunksizes["sample"], *own.shape[1:]), dtype=own.dtype
            ),
        )
        for name, own in empty.items()
    }
    template = xr.Dataset(
        variables, {"sample": X["sample"], "source": empty["source"], "label": empty["label"]}, empty.attrs
    )
    return xr.map_blocks(partial(type(fusion).infer, fusion), X, template=template)


def _frame(fusion: Fusion, part: pd.DataFrame) -> pd.DataFrame:
    # The index of a Dask DataFrame often repeats.
    result = fusion.infer(part.reset_index(drop=True))
    columns = {name: result[name].to_numpy() for name in ("decision", "entropy", "conflict")}
    for name, across in [("probability", "label"), ("fault", "source")]:
        columns |= {
            f"{name}.{key}": own for key, own in zip(result.indexes[across], result[name].to_numpy().T, strict=True)
        }
    # The type comes from the classes, not from the rows at hand, so that every partition has the same.
    classes = pd.Index(result.indexes["label"].tolist(), tupleize_cols=False)
    dtype = "string" if classes.inferred_type == "string" else classes.dtype
    return pd.DataFrame(columns, part.index).astype({"decision": dtype})
