"""Read Parquet, netCDF and NumPy files, whose columns have their own names and types."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from consilience.core.wording import listing
from consilience.tables.spelling import NESTED


def read_parquet(path: Path, cells: int) -> Iterator[pd.DataFrame]:
    """Read a file, or a folder of parts, in chunks of about `cells` cells. A column of lists is a vector."""
    from pyarrow import dataset, parquet

    if path.is_dir() and not any(part.suffix.lower() in (".parquet", ".pq") for part in path.rglob("*")):
        raise ValueError(f"{path} is a folder without Parquet files. For images, add --read; for tables, list them.")
    whole = dataset.dataset(path, format="parquet", partitioning="hive")
    empty = _leaves(pa.Table.from_batches([], whole.schema))
    widths = {field.name: _width(whole, field.name) for field in empty.schema if _is_vector(field.type)}
    rows = max(cells // max(len(whole.schema) + sum(widths.values()), 1), 1)
    done = 0
    for part in sorted(whole.get_fragments(), key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), part.path)):
        with parquet.ParquetFile(part.path, buffer_size=2**16, pre_buffer=False) as file:
            keys = dataset.get_partition_keys(part.partition_expression)
            if differing := {*file.schema_arrow.names, *keys} ^ set(whole.schema.names):
                raise ValueError(f"The parts of {path} differ in the columns {listing(sorted(differing))}.")
            index, start = (file.schema_arrow.pandas_metadata or {}).get("index_columns", []), done
            for batch in file.iter_batches(rows, use_threads=False):
                frame = _flat_frame(pa.table(batch), widths, done).assign(**keys)
                _name_rows(frame, index, done - start)
                done += len(frame)
                yield frame


def _is_vector(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and not pa.types.is_nested(kind.value_type)


def _leaves(table: Any) -> Any:
    """Give each field of a struct a column, at any depth. A tensor becomes the list that stores it."""
    tensors = [getattr(kind, "storage_type", None) for kind in table.schema.types]
    columns = [
        own.cast(kind) if kind and _is_vector(kind) else own for own, kind in zip(table.columns, tensors, strict=True)
    ]
    table = pa.table(columns, table.column_names)
    return _leaves(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _width(whole: Any, name: str) -> int:
    batches = whole.to_batches(columns=[name] if name in whole.schema.names else None)
    lengths = (compute.max(compute.list_value_length(_leaves(pa.table(batch))[name])).as_py() for batch in batches)
    return next(filter(None, lengths), 1)


def _flat_frame(table: Any, widths: dict[str, int], done: int) -> pd.DataFrame:
    names, columns = [], []
    table = _leaves(table)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in widths:
            names.append(name)
            columns.append(pa.repeat(NESTED, len(column)) if pa.types.is_nested(column.type) else column)
            continue
        lengths = compute.list_value_length(column).fill_null(0).to_numpy()
        if (odd := (lengths != 0) & (lengths != widths[name])).any():
            raise ValueError(
                f"The column {name!r} has {lengths[odd][0]} values in row {done + odd.argmax() + 1}, and "
                f"{widths[name]} in others. Give every row the same number."
            )
        values, starts = compute.list_flatten(column), np.cumsum(lengths) - lengths
        names += [f"{name}.#{at}" for at in range(widths[name])]
        columns += [values.take(pa.array(starts + at, mask=lengths == 0)) for at in range(widths[name])]
    frame = pa.table(columns, names).to_pandas(types_mapper=_exact_type)
    return frame.set_axis(pd.RangeIndex(done + 1, done + len(frame) + 1))


def _exact_type(kind: Any) -> Any:
    """Return a nullable pandas type for integers and decimals, so that they are never rounded to floats."""
    if pa.types.is_decimal(kind):
        return pd.ArrowDtype(pa.decimal128(kind.precision, kind.scale) if kind.bit_width < 128 else kind)
    if pa.types.is_integer(kind):
        return pd.UInt64Dtype() if kind == pa.uint64() else pd.Int64Dtype()
    return None


def _name_rows(frame: pd.DataFrame, index: list[Any], position: int) -> None:
    """Use a stored pandas index as the id. It is stored as a column or, if it is a range, as its start and step."""
    if len(index) == 1 and isinstance(index[0], str):
        if not index[0].startswith("__index_level_"):
            frame.attrs["id"] = index[0]
    elif len(index) == 1 and index[0]["name"] and index[0]["name"] not in frame:
        frame.insert(0, index[0]["name"], index[0]["start"] + index[0]["step"] * (position + np.arange(len(frame))))
        frame.attrs["id"] = str(index[0]["name"])


def read_netcdf(path: Path, _: int) -> Iterator[pd.DataFrame]:
    import xarray as xr
    from h5netcdf.legacyapi import default_fillvals

    from consilience import table

    try:
        raw = xr.load_dataset(path, decode_cf=False)
    except ValueError as error:
        raise ValueError(f"{path} is not a whole netCDF file.") from error
    # Unwritten cells hold netCDF's default fill value, which the file need not declare.
    for variable in raw.variables.values():
        if variable.dtype.kind in "fiu" and variable.dtype.itemsize > 1:
            unset = variable.dtype.type(default_fillvals[variable.dtype.str[1:]])
            if (variable.to_numpy() == unset).any() and pd.isna(variable.attrs.get("_FillValue")):
                variable.attrs["_FillValue"] = unset
    dataset = xr.decode_cf(raw).reset_coords()
    frame = table(dataset.drop_vars([name for name in dataset if not dataset[name].ndim]))
    for name in frame.columns.intersection(list(raw.variables)):
        # Decoding, or a join with missing values, turns integers into floats and so rounds the large ones.
        is_packed = raw[name].attrs.keys() & {"scale_factor", "add_offset", "_Unsigned"}
        if raw[name].dtype.kind in "iu" and frame[name].dtype.kind in "fiu" and not is_packed:
            whole = raw[name].to_numpy().astype(f"{raw[name].dtype.kind}8")
            frame[name] = pd.arrays.IntegerArray(whole, frame[name].isna().to_numpy())
    if not isinstance(frame.index, pd.RangeIndex):
        frame = frame.rename_axis("id" if "id" not in frame else frame.index.name).reset_index()
    yield frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def read_arrays(path: Path, _: int) -> Iterator[pd.DataFrame]:
    """Each array is a source, with a row for each sample. One that has no name of its own takes the file's."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a valid NumPy file of numbers or text. Pickled objects are not read."
        ) from error
    columns: dict[str, Any] = {}
    for name, array in arrays.items():
        for field, own in ({f: array[f] for f in array.dtype.names} if array.dtype.names else {name: array}).items():
            if (
                own.ndim not in (1, 2)
                or own.dtype.kind in "cV"
                or own.shape[:1] != next(iter(arrays.values())).shape[:1]
            ):
                raise ValueError(
                    f"{field!r} in {path} has the shape {own.shape}. Give a value or a vector for each row."
                )
            own = own.astype(str if own.dtype.kind == "S" else own.dtype.newbyteorder("=")).reshape(len(own), -1)
            columns |= {f"{field}.#{at}" if own.shape[1] > 1 else field: part for at, part in enumerate(own.T)}
    frame = pd.DataFrame(columns).rename(lambda row: row + 1)
    frame.attrs["by_position"] = True
    yield frame


READERS = {"Parquet": read_parquet, "netCDF": read_netcdf, "NumPy": read_arrays}
