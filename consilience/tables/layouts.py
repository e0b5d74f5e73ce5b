"""Convert wide, long and multi-file input to one table, with a row per item and `name` or `name.field` columns."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from consilience.core.wording import counted, listing, show
from consilience.tables import long_tables
from consilience.tables.bookkeeping import is_clock
from consilience.tables.cells import Cells, Column, Dialect
from consilience.tables.columns import ignored_headers, role_of
from consilience.tables.formats import join_chunks, name_of, read_chunks
from consilience.tables.headers import Expected, find, is_id_name, require, tidy_names
from consilience.tables.journal import Journal
from consilience.tables.merging import merged
from consilience.tables.spelling import MISSING_WORDS, as_text, key_of, name_key, tidy

# The id of files that are joined by the order of their rows.
_POSITION = "row number"


@dataclass(frozen=True)
class Request:
    """The files to read, and the user's options for them. The `journal` records how they were read.

    If a long table passes `is_crowd`, given any labels, its columns `item`, `rater` and `answer` are put in `crowds`.
    Otherwise each of its sources gets a column. Merging by time records in `held` which cells were carried forward.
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
    transposed: bool = False
    held: dict[str, pd.Series] = field(default_factory=dict)

    def cells(self) -> Cells:
        return Cells(str(self.paths[0]) if len(self.paths) == 1 else "The joined table", self.dialect, self.journal)


class _File(NamedTuple):
    """One input file. `name` is its source's name, and `long` has its item, source and answer columns, if any."""

    path: Path
    name: str
    frame: pd.DataFrame
    long: list[str]

    def headers(self, roles: Iterable[str | None]) -> dict[str, str]:
        """Map the file's headers to the `roles` that they fill. A role may be prefixed with the file's name."""
        found = {r: find(self.frame, r) or find(self.frame, r.removeprefix(f"{self.name}.")) for r in roles if r}
        return {header: role for role, header in found.items() if header}


def read_rows(
    request: Request, expected: Expected, target: str | None, usual: Mapping[str, Any] | None = None
) -> Iterator[pd.DataFrame]:
    """Yield one wide table: in chunks if `usual` has a model's notes on its training table, and otherwise whole.

    A long table and multiple files are always read whole, and joined. The result's `attrs` then hold the three `long`
    columns, the headers of each of the `files`, and the `clocks` among those. The `attrs` of any table may hold a
    `key`: several columns that together identify a row.
    """
    notes, stems, files = usual or {}, [name_of(path) for path in request.paths], []
    identifier, long = request.identifier or notes.get("id"), request.long or notes.get("long", ())
    time, sequence = request.time or notes.get("time"), request.sequence or notes.get("sequence")
    names = ",".join(filter(None, [identifier or "id", target, time, sequence, *(long or ["item"])]))
    named = set() if request.transposed else set(map(name_key, names.split(",")))

    def is_header(key: str) -> bool:
        return bool(named) and (name_key(key) in named or expected(key))

    for path, stem in zip(request.paths, stems, strict=True):
        chunks = read_chunks(path, is_header, request.dialect, request.journal)
        chunks = (_with_key(chunk, long[0] if long else identifier) for chunk in chunks)
        if (first := next(chunks, None)) is None:
            raise ValueError(f"{path} has no rows.")
        if usual is None or request.transposed or len(stems) > 1:
            first = join_chunks([first, *chunks], request.journal)
        first = _transposed(first, request, path) if request.transposed else first
        found = _long_columns(first, path, long, target, request, expected if usual is None or long else None)
        if not found and len(stems) == 1:
            yield from chain([first], chunks)
            return
        name = stem if stems.count(stem) == 1 else f"{path.resolve().parent.name}/{stem}"
        files.append(_File(path, name, join_chunks([first, *chunks], request.journal), found))
    longs = [file.long for file in files if file.long]
    if request.long and not longs:
        raise ValueError(f"None of the files has all the columns of --long: {listing(request.long)}.")
    attrs: dict[str, Any] = {"long": next(iter(longs), []), "files": {}, "clocks": [], "whole_names": []}
    attrs["decimal"] = "." if all(file.frame.attrs.get("decimal", ".") for file in files) else None
    given = request.identifier or next((own[0] for own in longs), None) or find(files[0].frame, identifier)
    if time and all(find(file.frame, time) for file in files) and name_key(given or time) == name_key(time):
        attrs |= {"id": None if sequence else time, "lifetimes": dict(notes.get("lifetimes", {}))}
        request = replace(request, time=time, sequence=sequence, dates=request.dates or notes.get("dates"))
        table = _merged(files, target, request, attrs)
    else:
        attrs["id"] = given or _shared_id(files, target)
        attrs["key"] = [part.strip() for part in attrs["id"].split(",")] if "key" in files[0].frame.attrs else []
        table = _joined(files, target, [time, sequence, *attrs["key"]], request, attrs)
    if table.columns.has_duplicates:
        raise ValueError(f"Two files give {show(table.columns[table.columns.duplicated()][0])}. Rename one.")
    table.attrs = attrs
    yield table


def _with_key(frame: pd.DataFrame, name: str | None) -> pd.DataFrame:
    """If `name` lists several columns, add the composite id that they form."""
    parts = [find(frame, part.strip()) for part in (name or "").split(",")]
    if len(parts) > 1 and all(parts) and not find(frame, name):
        ids = as_text(frame[parts[0]]).str.cat(frame[parts[1:]].apply(as_text), "|")
        frame[name], frame.attrs["key"] = ids.str.replace(r"^\|+$", "", regex=True), parts
    return frame


def _transposed(frame: pd.DataFrame, request: Request, path: Path) -> pd.DataFrame:
    """Transpose a table that has a row per rater. The items are the columns of the majority type, numbers or words."""
    cells, ignored = request.cells().aside(), ignored_headers(frame, request.ignore)
    key = require(frame, request.identifier or next(filter(is_id_name, frame), frame.columns[0]), path)
    columns = [Column(frame[h]) for h in frame if h != key and h not in ignored]
    numeric = {own.name: cells.is_numeric(own) for own in columns if not role_of(own, cells)}
    items = [name for name, kind in numeric.items() if kind == (2 * sum(numeric.values()) > len(numeric))]
    others = f" Not items: {listing(rest)}." if (rest := frame.columns.drop([key, *items]).tolist()) else ""
    request.journal.remark(f"Read {path} the other way round: each {key} is a source.{others}")
    turned = frame[items].astype(object).T.set_axis(tidy_names(_names(frame, key, path), key_of, path), axis=1)
    turned.attrs = {"id": "item", "whole_names": list(turned)}
    return turned.rename_axis("item").reset_index().rename(lambda row: row + 1)


def _long_columns(
    frame: pd.DataFrame, path: Path, names: Sequence[str], target: str | None, request: Request, known: Expected | None
) -> list[str]:
    """Return the item, source and answer columns if the table is long. A `known` source's column shows it is wide."""
    if request.long and len(request.paths) == 1:
        return [require(frame, name, path) for name in names]
    if len(found := [header for name in names if (header := find(frame, name))]) == 3:
        return found
    truth, ignored = find(frame, target), ignored_headers(frame, request.ignore)
    rest, identifier = frame.drop(columns=[*filter(None, [truth]), *ignored]), find(frame, request.identifier)
    if (found := long_tables.by_usual_names(rest)) or not known or any(map(known, rest)):
        return found
    if request.time or request.sequence or (identifier and frame[identifier].is_unique):
        return []
    labels = as_text(frame[truth]).replace("", None) if truth else None
    found, is_unambiguous = long_tables.by_shape(rest, labels, request.cells())
    if len(found) == 2 and len(request.paths) == 1:
        frame.attrs["key"] = found
    elif len(found) == 3 and not is_unambiguous:
        raise ValueError(
            f"{path} seems to hold one answer a row, since each {found[0]!r} comes once for each {found[1]!r}. Use "
            f"--long {shlex.quote(','.join(found))}, which names the item, the source and the answer; or, if its "
            f"columns are sources, --id {shlex.quote(','.join(h for h in frame if h in found[:2]))}."
        )
    return found if is_unambiguous else []


def _shared_id(files: list[_File], target: str | None) -> str:
    """Guess the column by which to join the files."""
    tables = [file.frame for file in files if not file.frame.attrs.get("by_position")]
    shared = [h for frame in tables[:1] for h in frame if h != find(frame, target) and all(find(t, h) for t in tables)]
    # Prefer an id whose values the files share, over one that keeps counting from file to file.
    ids = sorted(filter(is_id_name, shared), key=lambda h: not tables[0][h].isin(tables[-1][find(tables[-1], h)]).any())
    likely = [h for frame in tables[:1] for h in (frame.attrs.get("id"), *ids, frame.columns[0]) if h in shared]
    if not likely and len(tables) == len(files):
        raise ValueError("The files share no column that names the rows, so they cannot be joined. Name one with --id.")
    return str(likely[0]) if likely else _POSITION


def _one_source(frame: pd.DataFrame, name: str, target: str | None, attrs: dict[str, Any]) -> pd.DataFrame:
    """Prefix a file's columns with its name, and record them in the `attrs` of the joined table."""
    is_alone = frame.shape[1] == 1 and name != target
    own = {h: name if is_alone else f"{name}.{h.removeprefix(f'{name}.')}" for h in frame}
    attrs["files"][name] = own
    attrs["clocks"] += [own[header] for header in frame if len(own) > 1 and is_clock(frame[header])]
    return frame.rename(columns=own)


def _merged(files: list[_File], target: str | None, request: Request, attrs: dict[str, Any]) -> pd.DataFrame:
    """Merge the files by time. Each source of a long file is a log of its own."""
    logs, keys = {}, list(filter(None, [request.time, request.sequence]))
    for file in files:
        apart = file.headers([target]) | {require(file.frame, key, file.path): key for key in keys}
        roles, rest = file.frame[list(apart)].rename(columns=apart), file.frame.drop(columns=list(apart))
        if file.long:
            for source, values in rest[file.long[2]].groupby(_source_names(rest, file.long[1], file.path)):
                attrs["whole_names"].append(target if name_key(source) == name_key(target) else source)
                logs[source] = roles.loc[values.index, keys].join(values.rename(attrs["whole_names"][-1]))
            logs |= {file.name: roles.drop_duplicates()} if target in roles else {}
        else:
            logs[file.name] = roles.join(_one_source(rest, file.name, target, attrs))
    return merged(logs, keys, target, request, attrs["lifetimes"])


def _joined(
    files: list[_File], target: str | None, apart: list[str | None], request: Request, attrs: dict[str, Any]
) -> pd.DataFrame:
    """Join the files by id. Any of them may hold the `target`, or the other non-source columns in `apart`."""
    parts, journal, identifier = {}, request.journal, attrs["id"]
    shared: dict[Any, list[pd.Series]] = {role: [] for role in (target, *apart) if role != identifier}
    for file, ids in zip(files, _ids(files, identifier), strict=True):
        own = file.headers(shared)
        for header, role in own.items():
            shared[role].append(as_text(file.frame[header]).set_axis(ids))
        frame, path = file.frame.drop(columns=[ids.name, *own], errors="ignore"), file.path
        if file.long:
            answers = _answers(frame, ids, file.long[1], file.long[2], path, journal)
            if request.is_crowd and request.is_crowd(answers, pd.concat(shared[target]) if shared[target] else None):
                request.crowds["crowd" if sum(bool(other.long) for other in files) == 1 else file.name] = answers
                parts[path] = pd.DataFrame(index=ids.unique())
            else:
                parts[path] = _spread(answers, file.long[1], path)
                attrs["whole_names"] += list(parts[path])
        elif (repeats := ids.duplicated()).any():
            raise ValueError(
                f"Row {repeats.idxmax()} of {path} repeats the id {ids[repeats].iloc[0]!r}. Keep one row an id, name "
                "several columns with --id A,B, or see --long and --time."
            )
        else:
            parts[path] = _one_source(frame, file.name, target, attrs).set_axis(ids)
    joined = pd.concat(parts.values(), axis=1, sort=False)
    if len(parts) > 1 and len(joined) == sum(map(len, parts.values())):
        raise ValueError(
            f"No {identifier!r} is in two of the files, so there is nothing to join. Several files are read as one "
            "source each; if they are parts of one table, put their rows in one file. For sensors, see --time."
        )
    for path, part in parts.items():
        if len(absent := joined.index.difference(part.index, sort=False)):
            journal.remark(f"{path} lacks {counted(len(absent), 'id')} (first: {show(absent[0])}).")
    joined = joined.assign(**{role: _one_label_each(pd.concat(own), role) for role, own in shared.items() if own})
    joined.insert(0, identifier, joined.index, allow_duplicates=True)
    return joined


def _ids(files: list[_File], identifier: str) -> Iterator[pd.Series]:
    """Yield the ids of each file. An array takes those of the first table or, without one, counts its rows from 0."""
    ids, spellings = {}, dict[str, str]()
    for path, _, frame, long in files:
        if identifier != _POSITION and (find(frame, identifier) or not frame.attrs.get("by_position")):
            own = _names(frame, long[0] if long else require(frame, identifier, f"{path}, joined by --id,"), path)
            # 0.0 and 0 are one id, unless a file has both.
            plain = own.str.replace(r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0*)$", r"\1\2", regex=True)
            spellings = dict(zip(plain.tolist(), own.tolist(), strict=True)) | spellings
            ids[path] = plain.map(spellings) if plain.nunique() == own.nunique() else own
    first = next(iter(ids.values())).unique() if ids else np.arange(len(files[0].frame)).astype(str)
    for path, _, frame, _ in files:
        if path not in ids and len(frame) != len(first):
            raise ValueError(f"{path} has {len(frame):,} rows and no ids, but another file has {len(first):,}.")
        yield ids[path] if path in ids else pd.Series(first, frame.index, name=identifier)


def _names(frame: pd.DataFrame, header: str, path: Path) -> pd.Series:
    names = as_text(frame[header]).map(tidy)
    if (names == "").any():
        raise ValueError(f"Row {(names == '').idxmax()} of {path} has no {header!r}. Fill it in, or delete the row.")
    return names


def _source_names(frame: pd.DataFrame, header: str, path: Path) -> pd.Series:
    """Return the source of each row of a long table, with one spelling for each source."""
    names = _names(frame, header, path)
    return names.groupby(names.map(key_of)).transform("min")


def _answers(
    frame: pd.DataFrame, ids: pd.Series, source: str, answer: str, path: Path, journal: Journal
) -> pd.DataFrame:
    names = _source_names(frame, source, path)
    if others := [header for header in frame.columns if header not in (source, answer)]:
        journal.remark(f"Not used, as the table is long: {listing(others)}.")
    journal.remark(f"Read {path} as long: each row is one {source}'s {answer} on one {ids.name}.")
    return pd.DataFrame({"item": ids, "rater": names, "answer": frame[answer]})


def _spread(frame: pd.DataFrame, source: str, path: Path) -> pd.DataFrame:
    """Pivot a long table to one column for each source."""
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


def _one_label_each(labels: pd.Series, role: str) -> pd.Series:
    kept, clash = _one_each(labels)
    if clash is not None:
        item = labels.index[clash]
        raise ValueError(
            f"{show(item)} has more than one label under {role!r}: {listing(labels[[item]].unique())}. Keep one. If "
            f"some are a source's answers, name the right column with its file, as in --target FILE.{role}."
        )
    return kept


def _one_each(values: pd.Series) -> tuple[pd.Series, int | None]:
    """Keep one value for each index key. Also return the position of a value that conflicts with it, if any."""
    keys = as_text(values).map(key_of)
    # A word such as NA gives way to any other value. Otherwise it is kept, because it may be a class.
    order = np.argsort(keys.isin(MISSING_WORDS).to_numpy(int) + (keys == "").to_numpy(int), kind="stable")
    first = order[~values.index[order].duplicated()]
    clash = (keys.to_numpy() != keys.iloc[first].reindex(keys.index).to_numpy()) & ~keys.isin(MISSING_WORDS).to_numpy()
    return values.iloc[first], int(clash.argmax()) if clash.any() else None
