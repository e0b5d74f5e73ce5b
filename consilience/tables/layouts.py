"""Bring the three layouts to one: a table with a row for each item, and `name` or `name.field` columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from consilience.core.wording import counted, listing, show
from consilience.tables.cells import Cells, Dialect
from consilience.tables.formats import joined_runs, name_of, read_runs
from consilience.tables.headers import Expected, find, is_id_name, require
from consilience.tables.journal import Journal
from consilience.tables.spelling import GAPS, as_text, key_of, name_key, tidy

# The usual names of the item, the source and the answer of the long form.
_LONG_NAMES = [
    re.compile(r"(item|task|question)( ?id)?"),
    re.compile(r"(source|rater|worker|annotator|judge|coder|observer|reader|reviewer|labell?er)( ?id)?"),
    re.compile(r"answer|rating|response|vote|label|annotation"),
]


@dataclass(frozen=True)
class Request:
    """The files to read, and what the user has said of them. The `journal` records how they were read.

    A long table's columns `item`, `rater` and `answer` are set aside in `crowds` if they, with any labels, pass
    `is_crowd`. Otherwise each of its sources gets a column.
    """

    paths: Sequence[Path]
    identifier: str | None = None
    long: Sequence[str] = ()
    ignore: Sequence[str] = ()
    dialect: Dialect = field(default_factory=Dialect)
    journal: Journal = field(default_factory=Journal)
    is_crowd: Callable[[pd.DataFrame, pd.Series | None], bool] | None = None
    crowds: dict[str, pd.DataFrame] = field(default_factory=dict)
    sequence: str | None = None
    time: str | None = None
    dates: str | None = None

    def cells(self, dialect: Dialect) -> Cells:
        return Cells(str(self.paths[0]) if len(self.paths) == 1 else "The joined table", dialect, self.journal)


def read_rows(
    request: Request,
    expected: Expected,
    target: str | None,
    usual_id: str | None = None,
    usual_long: Sequence[str] = (),
) -> Iterator[pd.DataFrame]:
    """Yield the rows of one wide table in runs. The long form and several files are read whole, and joined by id.

    The `attrs` of a table that was long hold the names of its three columns, as `long`.
    """
    names = [request.identifier or usual_id or "id", target, *(request.long or usual_long or ["item"])]
    named = {name_key(name) for name in names if name}
    files, longs = {}, {}
    for path in request.paths:
        runs = read_runs(path, lambda key: name_key(key) in named or expected(key), request.dialect, request.journal)
        if (first := next(runs, None)) is None:
            raise ValueError(f"{path} has no rows.")
        if request.long and len(request.paths) == 1:
            longs[path] = [require(first, name, path) for name in request.long]
        elif long := _long_columns(first, request.long or usual_long, target):
            longs[path] = long
        elif len(request.paths) == 1:
            yield first
            yield from runs
            return
        files[path] = joined_runs([first, *runs], request.journal)
    if request.long and not longs:
        raise ValueError(f"None of the files has all the columns of --long: {listing(request.long)}.")
    identifier = request.identifier or next((long[0] for long in longs.values()), None) or _shared_id(files, usual_id)
    yield _joined(files, longs, identifier, target, request)


def _long_columns(frame: pd.DataFrame, names: Sequence[str], target: str | None) -> list[str]:
    found = [header for name in names if (header := find(frame, name))]
    if len(found) < 3:
        headers = [header for header in frame.columns if header != find(frame, target)]
        matches = [[header for header in headers if usual.fullmatch(name_key(header))] for usual in _LONG_NAMES]
        found = [own[0] for own in matches if len(own) == 1]
        plainly = list(map(key_of, found)) == ["item", "source", "answer"]
        if len(found) < 3 or not (plainly or frame[found[0]].duplicated().any()):
            return []
    return found


def seems_long(frame: pd.DataFrame, labels: pd.Series | None) -> tuple[str, ...]:
    """Return the columns of an item, a source and an answer, if each row seems to be one source's answer on one item.

    Such pairs hardly repeat, though items and sources do. Either their names say so, or all answer on all.
    """
    if not 3 <= frame.shape[1] <= 6 or len(frame) < 12:
        return ()
    codes = pd.DataFrame({header: pd.factorize(frame[header])[0] for header in frame})
    sizes = codes.nunique()
    for item, source in permutations(sizes.sort_values(ascending=False, kind="stable").index, 2):
        is_named = _LONG_NAMES[1].fullmatch(name_key(source)) or (is_id_name(item) and frame.shape[1] == 3)
        is_crossed = frame.shape[1] == 3 and len(frame) >= 0.9 * sizes[item] * sizes[source] and sizes[item] >= 5
        repeat = sizes[source] > 1 and 1.5 * max(sizes[item], sizes[source]) <= len(frame)
        if (is_named or is_crossed) and repeat and codes.duplicated([item, source]).mean() <= 0.1:
            one_label = labels is None or labels.groupby(codes[item].to_numpy()).nunique().max() <= 1
            if one_label:
                return item, source, sizes.drop([item, source]).idxmin()
    return ()


def _shared_id(files: dict[Path, pd.DataFrame], usual: str | None) -> str:
    first, *others = files.values()
    shared = [header for header in first.columns if all(find(frame, header) for frame in others)]
    likely = [find(first, usual), first.attrs.get("id"), *filter(is_id_name, shared), first.columns[0]]
    if (identifier := next((header for header in likely if header in shared), None)) is None:
        raise ValueError("The files share no column that names the rows, so they cannot be joined. Name one with --id.")
    return str(identifier)


def _joined(
    files: dict[Path, pd.DataFrame], longs: dict[Path, list[str]], identifier: str, target: str | None, request: Request
) -> pd.DataFrame:
    stems = [name_of(path) for path in files]
    parts, labels, journal = {}, [], request.journal
    for (path, frame), stem in zip(files.items(), stems, strict=True):
        key = longs[path][0] if path in longs else require(frame, identifier, f"{path}, which is to be joined by --id,")
        ids, frame = _names(frame, key, path), frame.drop(columns=key)
        if (header := find(frame, target)) is not None:
            labels.append(as_text(frame.pop(header)).set_axis(ids))
        if path in longs:
            answers = _answers(frame, ids, longs[path][1], longs[path][2], path, journal)
            if request.is_crowd and request.is_crowd(answers, pd.concat(labels) if labels else None):
                request.crowds["crowd" if len(longs) == 1 else stem] = answers
                parts[path] = pd.DataFrame(index=ids.unique())
            else:
                parts[path] = _spread(answers, longs[path][1], path)
        else:
            name = stem if stems.count(stem) == 1 else f"{path.resolve().parent.name}/{stem}"
            parts[path] = _one_source(frame, ids, name, path)
    joined = pd.concat(parts.values(), axis=1, sort=False)
    if joined.columns.has_duplicates:
        raise ValueError(f"Two files give {show(joined.columns[joined.columns.duplicated()][0])}. Rename one.")
    if len(parts) > 1 and len(joined) == sum(map(len, parts.values())):
        raise ValueError(
            f"No {identifier!r} is in two of the files, so there is nothing to join. Several files are read as one "
            "source each; if they are parts of one table, put their rows in one file."
        )
    for path, part in parts.items():
        if len(absent := joined.index.difference(part.index, sort=False)):
            journal.remark(f"{path} lacks {counted(len(absent), 'id')} (first: {show(absent[0])}).")
    if labels:
        joined[target] = _one_label_each(pd.concat(labels))
    joined.insert(0, identifier, joined.index)
    point_is_likely = all(frame.attrs.get("decimal", ".") for frame in files.values())
    joined.attrs = {
        "decimal": "." if point_is_likely else None,
        "id": identifier,
        "long": next(iter(longs.values()), []),
        "whole_names": [name for path in longs for name in parts[path].columns],
    }
    return joined


def _names(frame: pd.DataFrame, header: str, path: Path) -> pd.Series:
    names = as_text(frame[header]).map(tidy)
    if (names == "").any():
        raise ValueError(f"Row {(names == '').idxmax()} of {path} has no {header!r}. Fill it in, or delete the row.")
    return names


def _one_source(frame: pd.DataFrame, ids: pd.Series, name: str, path: Path) -> pd.DataFrame:
    if ids.duplicated().any():
        row = ids.duplicated().idxmax()
        raise ValueError(f"Row {row} of {path} repeats the id {ids[row]!r}. Keep one row an id, or see --long.")
    headers = [name] if frame.shape[1] == 1 else [f"{name}.{header}" for header in frame.columns]
    return frame.set_axis(headers, axis=1).set_axis(ids)


def _answers(
    frame: pd.DataFrame, ids: pd.Series, source: str, answer: str, path: Path, journal: Journal
) -> pd.DataFrame:
    names = _names(frame, source, path)
    names = names.groupby(names.map(key_of)).transform("min")
    if others := [header for header in frame.columns if header not in (source, answer)]:
        journal.remark(f"Not used, as the table is long: {listing(others)}.")
    journal.remark(f"Read {path} as long: each row is one {source}'s {answer} on one {ids.name}.")
    return pd.DataFrame({"item": ids, "rater": names, "answer": frame[answer]})


def _spread(frame: pd.DataFrame, source: str, path: Path) -> pd.DataFrame:
    ids, names = frame["item"], frame["rater"]
    pairs = pd.MultiIndex.from_arrays([ids, names])
    kept, clash = _one_each(frame["answer"].set_axis(pairs))
    if clash is not None:
        rows = frame.index[pairs == pairs[clash]]
        raise ValueError(
            f"{path} has more than one answer from {show(names.iloc[clash])} on {show(ids.iloc[clash])}: "
            f"{listing(frame['answer'][rows])}, in the rows {listing(rows)}. Delete all but one, or give each its own "
            f"name under {source!r}."
        )
    return kept.unstack().reindex(index=ids.unique(), columns=sorted(names.unique()))


def _one_label_each(labels: pd.Series) -> pd.Series:
    kept, clash = _one_each(labels)
    if clash is not None:
        item = labels.index[clash]
        raise ValueError(
            f"{show(item)} has more than one label: {listing(labels[[item]].unique())}. Keep one. If some are a "
            "source's answers, give the true classes another header."
        )
    return kept


def _one_each(values: pd.Series) -> tuple[pd.Series, int | None]:
    """Keep one value for each key of the index. Also return the position of a value that differs from the kept one."""
    keys = as_text(values).map(key_of)
    # A word for a gap gives way to any other value, but is kept otherwise: it may be a class.
    order = np.argsort(keys.isin(GAPS).to_numpy(int) + (keys == "").to_numpy(int), kind="stable")
    first = order[~values.index[order].duplicated()]
    clash = (keys.to_numpy() != keys.iloc[first].reindex(keys.index).to_numpy()) & ~keys.isin(GAPS).to_numpy()
    return values.iloc[first], int(clash.argmax()) if clash.any() else None
