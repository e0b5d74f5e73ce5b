"""Bring the three layouts to one: a table with a row for each item, and `name` or `name.field` columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from consilience.core.wording import listing, show
from consilience.tables.cells import MISSING_WORDS, as_text, key_of, tidy
from consilience.tables.formats import Dialect, Expected, name_of, read_chunks

LONG_FORM = "item", "source", "answer"


def find(frame: pd.DataFrame, name: str | None) -> str | None:
    """Return the header that spells `name`, if there is one."""
    return next((header for header in frame.columns if name is not None and key_of(header) == key_of(name)), None)


def require(frame: pd.DataFrame, name: str, where: Path | str) -> str:
    if (header := find(frame, name)) is None:
        raise ValueError(f"{where} has no column {show(name)}. Its columns are {listing(frame.columns, most=12)}.")
    return header


def read_rows(
    paths: Sequence[Path],
    expected: Expected,
    dialect: Dialect,
    identifier: str | None,
    target: str | None,
    long: Sequence[str],
) -> Iterator[pd.DataFrame]:
    """Yield the rows of one wide table in runs. The long form and several files are read whole, and joined by id."""
    named = {key_of(name) for name in (identifier or "id", target, *(long or LONG_FORM[:1])) if name}
    parts = []
    for path in paths:
        chunks = read_chunks(path, lambda key: key in named or expected(key), dialect)
        first = next(chunks, None)
        if first is None:
            raise ValueError(f"{path} has no rows.")
        columns = [find(first, name) for name in long or LONG_FORM]
        if long and len(paths) == 1:
            columns = [require(first, name, path) for name in long]
        if len(paths) == 1 and not all(columns):
            yield first
            yield from chunks
            return
        frame = pd.concat([first, *chunks])
        identifier = identifier or (columns[0] if all(columns) else None)
        parts.append((path, frame, columns))
    wide, labels = [], []
    for path, frame, columns in parts:
        key = (
            columns[0]
            if all(columns)
            else require(frame, identifier or "id", f"{path}, which is to be joined by --id,")
        )
        ids = as_text(frame.pop(key)).map(tidy)
        if (ids == "").any():
            raise ValueError(f"Row {(ids == '').idxmax()} of {path} has no {key!r}, so it cannot be joined.")
        if (header := find(frame, target)) is not None:
            labels.append(as_text(frame.pop(header)).set_axis(ids))
        wide.append(
            _spread(frame, ids, columns[1], columns[2], path) if all(columns) else _one_source(frame, ids, path)
        )
    joined = pd.concat(wide, axis=1, sort=False)
    if joined.columns.has_duplicates:
        raise ValueError(
            f"Two files give the source {show(joined.columns[joined.columns.duplicated()][0])}. Rename one."
        )
    if labels:
        joined[target] = _agreed(pd.concat(labels), "label")
    joined.insert(0, identifier or "id", joined.index)
    joined.attrs = {
        "decimal": min((frame.attrs.get("decimal", ".") for _, frame, _ in parts), key=bool),
        "id": identifier or "id",
    }
    yield joined


def _one_source(frame: pd.DataFrame, ids: pd.Series, path: Path) -> pd.DataFrame:
    if ids.duplicated().any():
        row = ids.duplicated().idxmax()
        raise ValueError(f"Row {row} of {path} repeats the id {ids[row]!r}. Keep one row an id, or see --long.")
    headers = [name_of(path)] if frame.shape[1] == 1 else [f"{name_of(path)}.{header}" for header in frame.columns]
    return frame.set_axis(headers, axis=1).set_axis(ids)


def _spread(frame: pd.DataFrame, ids: pd.Series, source: str | None, answer: str | None, path: Path) -> pd.DataFrame:
    names = as_text(frame[source]).map(tidy)
    if (names == "").any():
        raise ValueError(f"Row {(names == '').idxmax()} of {path} has no {source!r}.")
    names = names.groupby(names.map(key_of)).transform("first")
    answers = _agreed(as_text(frame[answer]).set_axis(pd.MultiIndex.from_arrays([ids, names])), "answer")
    # A dot in a name would be read as the start of a field.
    return (
        answers.unstack()
        .reindex(index=ids.unique(), columns=names.unique())
        .rename(columns=lambda name: name.replace(".", "_"))
    )


def _agreed(values: pd.Series, noun: str) -> pd.Series:
    """Keep one value for each key of the index, and refuse two that differ."""
    keys = values.map(key_of)
    # A word for "missing" gives way to any other value, but is kept otherwise: it may be a class.
    order = (keys.isin(MISSING_WORDS).astype(int) + (keys == "").astype(int)).to_numpy().argsort(kind="stable")
    values, keys = values.iloc[order], keys.iloc[order]
    first = ~values.index.duplicated()
    clash = (keys.to_numpy() != keys[first].reindex(keys.index).to_numpy()) & ~keys.isin(MISSING_WORDS).to_numpy()
    if clash.any():
        where = values.index[clash.argmax()]
        raise ValueError(f"{show(where)} has more than one {noun}: {listing(values.loc[[where]].unique())}. Keep one.")
    return values[first]
