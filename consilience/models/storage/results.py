"""Store a result as ordinary netCDF variables, with notes on the names and labels that netCDF cannot represent."""

import re
from datetime import timedelta, timezone
from typing import IO, Any

import h5netcdf
import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.labelled import labels_variable
from consilience.core.numerics import Array


def flatten(result: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """Return a Dataset that netCDF can hold, and what `restore` needs to undo the changes."""
    if stacked := [name for name, index in result.indexes.items() if isinstance(index, pd.MultiIndex)]:
        raise ValueError(f"The result is stacked along {stacked[0]!r}. Call unstack or reset_index before saving it.")
    names = list(dict.fromkeys([*result.variables, *result.dims]))
    legal = {
        n: n if isinstance(n, str) and re.fullmatch(r"\w([^/\x00-\x1f]*\S)?", n) else f"name {i}"
        for i, n in enumerate(names)
    }
    variables, notes = {}, {}
    for name, variable in result.variables.items():
        values = variable.to_numpy()
        note = dict[str, Any](attrs=variable.attrs)
        if isinstance(variable.dtype, pd.DatetimeTZDtype):
            # netCDF holds times in UTC.
            values = pd.DatetimeIndex(values).tz_convert(None).to_numpy()
            zone = variable.dtype.tz
            note["zone"] = zone.utcoffset(None).total_seconds() if isinstance(zone, timezone) else str(zone)
        if values.dtype.kind in "OUSMm":
            note["dtype"] = values.dtype.str
        if values.dtype.kind in "OS" and not all(type(value) is str for value in values.flat):
            # Other programs see the labels as text. The note keeps them with their types.
            positions: dict[tuple[type, Any], int] = {}
            codes = [positions.setdefault((type(value), value), len(positions)) for value in values.flat]
            note |= {"labels": [value for _, value in positions], "codes": np.array(codes, dtype=int)}
            values = np.array(["" if value is None else str(value) for value in values.flat]).reshape(values.shape)
        values = values.astype(str) if values.dtype.kind == "O" else values
        variables[legal[name]] = ([legal[dim] for dim in variable.dims], values)
        notes[name] = note
    flat = xr.Dataset(
        variables, attrs={k: v for k, v in result.attrs.items() if isinstance(k, str) and isinstance(v, str)}
    )
    flat = flat.set_coords([legal[name] for name in result.coords])
    return flat, {"names": {legal[name]: name for name in names}, "variables": notes, "attrs": result.attrs}


def restore(flat: xr.Dataset, notes: dict[str, Any]) -> xr.Dataset:
    names = notes["names"]
    data = dict[Any, Any]()
    coordinates = dict[Any, Any]()
    for legal, variable in flat.variables.items():
        note = notes["variables"][names[legal]]
        values: Array = variable.to_numpy()
        if "labels" in note:
            values = np.fromiter(note["labels"], object, len(note["labels"]))[note["codes"]].reshape(values.shape)
        if "dtype" in note:
            # Rows that were appended may hold longer text than the first did.
            values = values.astype(str if note["dtype"].startswith("<U") and values.size else note["dtype"])
        dimensions = tuple(names[dim] for dim in variable.dims)
        restored = labels_variable(dimensions, values)
        if "zone" in note and dimensions:
            zone = note["zone"] if isinstance(note["zone"], str) else timezone(timedelta(seconds=note["zone"]))
            restored = xr.Variable(dimensions, pd.DatetimeIndex(values, tz="UTC").tz_convert(zone))
        restored.attrs = note["attrs"]
        (coordinates if legal in flat.coords else data)[names[legal]] = restored
    return xr.Dataset(data, coordinates, notes["attrs"])


def append(target: IO[bytes], flat: xr.Dataset) -> None:
    """Add the rows of a flattened result to a file whose `sample` dimension is unlimited."""
    with h5netcdf.File(target, "r+") as file:
        start = file.dimensions["sample"].size
        file.resize_dimension("sample", start + flat.sizes["sample"])
        for name, variable in flat.variables.items():
            if "sample" in variable.dims:
                values = variable.to_numpy()
                file[name][start:] = values.astype({"U": object, "b": np.int8}.get(values.dtype.kind, values.dtype))
