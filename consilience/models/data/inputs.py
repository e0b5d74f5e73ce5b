"""Read every form of `X` as one batch of named sources."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from consilience.core.aliases import SourceData
from consilience.core.batch import Batch, Column, align, as_array, column_of, foreign_frame, require_unique
from consilience.core.marks import MARK
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import listing, require_known, show
from consilience.models.data import long_form

# `table` writes the i-th column of a bare array as "name.#i", which cannot be mistaken for the class i.
_POSITION = "#{}"
_PLAIN = (float, int, str, np.number, np.bool_)
_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
_CELLS = _NUMBERS | {str, np.str_, type(None)}


def table(X: "SourceData | Batch") -> pd.DataFrame:
    """Convert any form of `X` to one DataFrame, which scikit-learn's splitters can split by row.

    Parameters
    ----------
    X : SourceData
        The sources' readings, in any form that a fusion takes.

    Returns
    -------
    DataFrame of shape (rows, columns)
        A source of single values has the column `name`. Any other has `name.field` for each field, or `name.#0`,
        `name.#1` and so on if its fields have no names.

    Examples
    --------
    >>> table({"ranger": ["oak", "elm"], "camera": pd.DataFrame({"oak": [0.9, 0.3], "elm": [0.1, 0.7]})})
      ranger  camera.oak  camera.elm
    0    oak         0.9         0.1
    1    elm         0.3         0.7
    """
    batch = X if isinstance(X, Batch) else read_sources(X)
    parts = []
    for name in batch.columns:
        readings = batch.readings(name)
        part = pd.DataFrame(readings.values, index=batch.index)
        fields = readings.fields or [_POSITION.format(position) for position in part]
        part.columns = [name] if readings.values.ndim == 1 else [f"{name}.{field}" for field in fields]
        parts.append(part)
    return pd.concat(parts, axis=1).infer_objects()


def read_sources(X: Any, names: Sequence[str] | None = None, owner: str = "the fusion") -> Batch:
    """Split `X` into sources, and align them. If their `names` are known, any other name is an error."""
    if long_form.stands_alone(X, names):
        X = {names[0] if names else "crowd": X}
    records = _as_records(X)
    if names is not None and (row := _one_row(X, records, tuple(names))):
        return row
    frame = _from_records(records) if records else foreign_frame(X)
    if frame is not None:
        grouped = group_headers(frame.columns, names).items()
        columns = {name: replace(_from_frame(frame, name, fields), index=None) for name, fields in grouped}
    elif isinstance(X, pd.DataFrame) and not X.columns.identical(pd.RangeIndex(X.shape[1])):
        grouped = group_headers(X.columns, names).items()
        require_unique(X.index, f"X, with the sources {listing(dict(grouped))},")
        columns = {name: _from_frame(X, name, fields) for name, fields in grouped}
    elif isinstance(X, Mapping) and not issparse(X):
        subjects = {name: f"Source {show(name)}" for name in X if X[name] is not None}
        columns = {str(name): long_form.grouped(column_of(X[name], about), about) for name, about in subjects.items()}
    else:
        return _from_array(X, names, owner)
    columns.pop(MARK, None)
    if names is not None:
        require_known(columns, names, noun="source", where="X")
    return align(dict[Hashable, Column](columns.items()), "Source")


def _one_row(X: Any, records: Sequence[Mapping[Any, Any]], names: tuple[str, ...]) -> Batch | None:
    """Read one record or a one-row DataFrame by a fast path. Return None unless all its cells are scalars."""
    if len(records) == 1:
        index, given = None, dict(_cells(records[0]))
        headers = tuple(header for header, cell in given.items() if cell is not None or header not in names)
        cells = [given[header] for header in headers]
    elif isinstance(X, pd.DataFrame) and len(X) == 1:
        index, headers, cells = X.index, tuple(X.columns.tolist()), X.to_numpy(object)[0].tolist()
    else:
        return None
    if not (_CELLS.issuperset(map(type, cells)) and (layout := _layout(headers, names))):
        return None
    columns: dict[Hashable, Column] = {}
    for name, fields, positions in layout:
        own = [cells[positions]] if isinstance(positions, int) else [cells[at] for at in positions]
        values = np.array(own, None if _NUMBERS.issuperset(map(type, own)) else object)
        columns[name] = Column(values if isinstance(positions, int) else values[None], fields, index)
    return Batch(columns, 1, Ledger("Source", index))


@lru_cache(maxsize=64)
def _layout(headers: tuple[Any, ...], names: tuple[str, ...]) -> list[tuple[str, Any, Any]]:
    """Return each source's name, fields and column positions, or [] if some header belongs to no known source."""
    known = {header for header in headers if isinstance(header, str) and header.startswith(names)}
    if len(known) < len(headers) or any(header.rpartition(".")[0] in known for header in known):
        return []
    groups = group_headers(headers, names)
    return [(name, *_fields(fields)) for name, fields in groups.items()] if groups.keys() <= set(names) else []


def plain_record(record: Any, names: Collection[str]) -> Batch | None:
    """Read a dict of scalars and vectors, keyed by source, by a fast path. Return None for any other record."""
    if not (isinstance(record, dict) and all(name in names for name in record)):
        return None
    columns: dict[Hashable, Column] = {}
    for name, value in record.items():
        if isinstance(value, _PLAIN) or (type(value) is np.ndarray and value.ndim == 1):
            columns[name] = Column(np.array([value], object if isinstance(value, str) else None))
        elif value is not None:
            return None
    return Batch(columns, 1, Ledger("Source", None))


def as_one_row(record: Any) -> Any:
    """Return any record in a form that `read_sources` takes for one row."""
    if isinstance(record, list | tuple | np.ndarray) and np.ndim(record) == 1:
        return [list(record)]
    if not isinstance(record, Mapping | pd.Series | pd.DataFrame):
        raise TypeError(f"A record is a mapping from source to reading, or a row of a table, not {show(record)}.")
    return record if isinstance(record, pd.DataFrame) else [dict(record.items())]


def no_readings(index: pd.Index) -> Batch:
    return Batch({}, len(index), Ledger("Source", index))


def all_readings(batch: Batch, names: Sequence[str]) -> dict[str, Readings]:
    """Read all rows of each named source. A source that is absent from the batch is NaN in every row."""
    absent = np.full(batch.rows, np.nan)
    return {n: batch.readings(n) if n in batch.columns else Readings(n, absent, None, batch.ledger) for n in names}


def group_headers(headers: Iterable[Any], names: Sequence[str] | None) -> dict[str, dict[Any, int]]:
    """Map each source to the column position of each of its fields. A header without a field has the field None."""
    known = set(names or ())
    groups: dict[str, dict[Any, int]] = {}
    for position, header in enumerate(headers):
        if isinstance(header, tuple):
            name = str(header[0])
            field = header[1]
        else:
            text = str(header)
            cuts = [cut for cut, letter in enumerate(f"{text}.") if letter == "."]
            # A declared name may itself hold dots, so the longest one that fits is taken.
            cut = next((cut for cut in reversed(cuts) if text[:cut] in known), cuts[0])
            name, field = text[:cut], text[cut + 1 :]
        fields = groups.setdefault(name, {})
        field = None if field == "" else field
        if field in fields or (fields and (field is None or None in fields)):
            raise ValueError(f"X has more than one column for {show(header)}. Rename or drop one of them.")
        fields[field] = position
    return groups


def of_sources(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Keep the columns of these sources."""
    groups = group_headers(frame.columns, list(names))
    return frame.iloc[:, [at for name, fields in groups.items() if name in names for at in fields.values()]]


def _as_records(X: Any) -> Sequence[Mapping[Any, Any]]:
    """Return `X` as a list of records, or [] if it is neither such a list nor one record (a mapping with a scalar)."""
    if isinstance(X, dict | pd.Series) and not issparse(X):
        record = X if isinstance(X, dict) else dict(zip(X.index.tolist(), X.tolist(), strict=True))
        given = [value for value in record.values() if value is not None]
        is_record = any(np.isscalar(value) or value is pd.NA or isinstance(value, dict) for value in given)
        named = isinstance(X, dict) or all(isinstance(name, str) for name in record)
        if named and isinstance(X, pd.Series) and len(record) < len(X):
            raise ValueError(f"X has more than one value for {show(X.index[X.index.duplicated()][0])}. Drop one.")
        return [record] if named and len(X) and (is_record or not given) else []
    return X if isinstance(X, list | tuple) and all(isinstance(record, Mapping) for record in X) else []


def _from_records(records: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame([dict(_cells(record)) for record in records]).infer_objects()
    # A vector that is missing in one record must not become a column beside its fields.
    parents = {header.rpartition(".")[0] for header in frame.columns}
    return frame.drop(columns=[header for header in parents.intersection(frame) if frame[header].isna().all()])


def _cells(record: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten a record into (header, value) pairs, with `name.field` headers for nested values."""
    for name, value in record.items():
        if type(value) in _CELLS:
            yield str(name), value
        elif isinstance(value, Mapping | pd.Series):
            yield from ((f"{name}.{field}", cell) for field, cell in value.items())
        elif np.ndim(value):
            cells = as_array(value, f"Source {show(name)}").ravel()
            yield from ((f"{name}.{_POSITION.format(at)}", cell) for at, cell in enumerate(cells))
        else:
            yield str(name), value


def _fields(fields: dict[Any, int]) -> tuple[tuple[Any, ...] | None, int | list[int]]:
    """Return a source's field names, or None, and their column positions, or the one position of a single value."""
    if None in fields:
        return None, fields[None]
    numbered = [_POSITION.format(position) for position in range(len(fields))]
    if set(numbered) == set(fields):
        return None, [fields[field] for field in numbered]
    return tuple(fields), list(fields.values())


def _from_frame(frame: pd.DataFrame, name: str, fields: dict[Any, int]) -> Column:
    named, positions = _fields(fields)
    if isinstance(positions, int):
        return column_of(frame.iloc[:, positions], f"Source {show(name)}")
    if positions == list(range(positions[0], positions[-1] + 1)):
        # A slice is a view, from which each chunk is read much more quickly.
        return Column(frame.iloc[:, positions[0] : positions[-1] + 1], named, frame.index)
    return Column(frame, named, frame.index, positions)


def _from_array(X: Any, names: Sequence[str] | None, owner: str) -> Batch:
    index = X.index if isinstance(X, pd.DataFrame) else None
    values = as_array(X, "X")
    if values.ndim != 2:
        raise ValueError(
            f"X has the shape {values.shape}, but an array must have one row a sample and one column a source. "
            "Reshape your data, or give a mapping from each source's name to its values."
        )
    rows, width = values.shape
    if width == 0:
        raise ValueError(f"X has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required.")
    names = [f"x{position}" for position in range(width)] if names is None else names
    if width != len(names):
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {len(names)} features as input: one column for each "
            f"of the sources {listing(names)}. To give other columns, use a mapping or a DataFrame with names."
        )
    if index is not None:
        require_unique(index, "X")
    return Batch(dict(zip(names, map(Column, values.T), strict=True)), rows, Ledger("Source", index))
