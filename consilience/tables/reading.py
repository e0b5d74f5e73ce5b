"""From table files to the `X` and `y` of a fusion."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.wording import listing, require_known, show
from consilience.models.fusion import Fusion
from consilience.models.inputs import group_headers
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores
from consilience.tables.cells import DOUBTFUL_WORDS, Cells, as_text, key_of
from consilience.tables.formats import Dialect
from consilience.tables.layouts import find, read_rows, require

ID_HEADER = re.compile(r"(.*[ _-])?(id|uuid|guid)|id[ _-].*|identifier|index|row|column 1|unnamed: 0|__index_level_0__")
# With fewer rows, a real source may well have no two values alike.
_ENOUGH_TO_TELL = 20


@dataclass(frozen=True)
class Request:
    """The files to read, and what the user has said of them."""

    paths: Sequence[Path]
    identifier: str | None = None
    long: Sequence[str] = ()
    ignore: Sequence[str] = ()
    dialect: Dialect = field(default_factory=Dialect)

    def cells(self, dialect: Dialect) -> Cells:
        return Cells(
            str(self.paths[0]) if len(self.paths) == 1 else "The joined files",
            dialect.decimal,
            dialect.missing,
            dialect.keep,
        )


@dataclass(frozen=True)
class TrainingTable:
    """`notes` say how the table was read. They are kept with the model, so that later files are read alike."""

    X: Any
    y: pd.Series | None
    groups: pd.Series | None
    left_out: list[str]
    notes: dict[str, Any]


def read_training(
    request: Request, target: str | None, group: str | None, kinds: Mapping[str, Source], *, only_declared: bool
) -> TrainingTable:
    """Read a table to fit on. `kinds` are the sources that were declared: all of them, if `only_declared`."""
    declared = {key_of(name): name for name in kinds}
    chunks = list(
        read_rows(request.paths, _naming(declared), request.dialect, request.identifier, target, request.long)
    )
    frame, cells = pd.concat(chunks), request.cells(request.dialect)
    frame.attrs = chunks[0].attrs
    if not len(frame):
        raise ValueError(f"{cells.source} has a header, but no rows.")
    target, group, identifier = (
        n and require(frame, n, cells.source) for n in (target, group, frame.attrs.get("id") or request.identifier)
    )
    rest = frame.drop(
        columns=[name for name in {target, group, identifier} if name] + _ignored(frame, request.ignore, strict=True)
    )
    rest = rest.loc[:, [not (re.fullmatch(r"column \d+", h) and (as_text(rest[h]) == "").all()) for h in rest.columns]]
    layout = _layout(rest.columns, declared)
    require_known(kinds, layout, noun="column of the table", where="The declaration")
    suspects = [
        n for n, own in layout.items() if n not in kinds and None in own and _is_identifier(rest[own[None]], cells)
    ]
    identifier = identifier or next((layout[n][None] for n in suspects if rest[layout[n][None]].is_unique), None)
    layout = {n: own for n, own in layout.items() if n in kinds or not (only_declared or n in suspects)}
    if not layout:
        raise ValueError(f"{cells.source} has no column that could be a source, among {listing(frame.columns)}.")
    used = [header for own in layout.values() for header in own.values()]
    cells.survey(frame, used)
    spellings: dict[str, Any] = {}
    y = None if target is None else read_target(frame, target, layout, cells, spellings)
    X = {}
    for name, own in layout.items():
        if len(own) == 1 and _holds_words(frame[next(iter(own.values()))], kinds.get(name), cells, spellings):
            states = {key_of(state): state for state in getattr(kinds.get(name), "states", None) or ()}
            spellings |= {key: state for key, state in states.items() if key not in spellings}
            X[name] = pd.Series(cells.words(frame[next(iter(own.values()))], spellings), frame.index, object)
        else:
            X[name] = _numbers(frame, own, cells, spellings)
    left_out = [header for header in frame.columns if header not in (*used, target, group)]
    others = [name for name in (*left_out, target, group) if name]
    notes = {"id": identifier, "other_columns": others, "missing": list(request.dialect.missing)}
    return TrainingTable(X, y, read_group(frame, group, cells), left_out, notes)


def read_new(request: Request, fusion: Fusion) -> Iterator[tuple[pd.Series | None, dict[str, Any]]]:
    """Yield the ids and the sources of each run of rows, spelt as the `fusion` knows them."""
    notes = getattr(fusion, "table_", {})
    declared, others = (
        {key_of(name): name for name in fusion.sources_},
        set(map(key_of, notes.get("other_columns", ()))),
    )
    dialect = replace(request.dialect, missing=(*request.dialect.missing, *notes.get("missing", ())))
    cells, classes = request.cells(dialect), {key_of(label): label for label in fusion.classes_.tolist()}
    layout: dict[str, dict[Any, str]] = {}
    identifier, long = request.identifier or notes.get("id"), request.long
    for frame in read_rows(request.paths, _naming(declared), dialect, identifier, notes.get("target"), long):
        if not layout:
            identifier = (
                require(frame, request.identifier, cells.source)
                if request.identifier and "id" not in frame.attrs
                else find(frame, frame.attrs.get("id", identifier))
            )
            rest = frame.columns.drop(
                [*filter(None, [identifier]), *_ignored(frame, request.ignore, strict=False)], errors="ignore"
            )
            found = _layout(rest, declared)
            unknown = [
                h
                for n, own in found.items()
                if n not in fusion.sources_
                for h in own.values()
                if key_of(h) not in others
            ]
            identifier = identifier or next((h for h in unknown if ID_HEADER.fullmatch(key_of(h))), None)
            layout = {name: own for name, own in found.items() if name in fusion.sources_}
            _check_names([h for h in unknown if h != identifier and not h.startswith("column ")], layout, fusion, cells)
        cells.survey(frame, [header for own in layout.values() for header in own.values()])
        X = {}
        for name, own in layout.items():
            source, column = fusion.sources_[name], frame[next(iter(own.values()))]
            states = source.states_ if not isinstance(source, Measurement) else None
            if (
                len(own) == 1
                and states
                and not (all(type(s) in (int, float) for s in states) and cells.is_numeric(column))
                and (isinstance(source, Category) or not cells.is_numeric(column))
            ):
                X[name] = pd.Series(
                    cells.words(column, {key_of(state): state for state in states}), frame.index, object
                )
            else:
                fields = getattr(source, "_fields", None)
                X[name] = _numbers(frame, own, cells, {key_of(f): f for f in fields} if fields else classes)
        yield (None if identifier is None else as_text(frame[identifier]).rename(identifier)), X


def _check_names(unknown: list[str], layout: Mapping[str, Any], fusion: Fusion, cells: Cells) -> None:
    absent = [name for name in fusion.sources_ if name not in layout]
    if not layout or (absent and unknown):
        raise ValueError(
            f"{cells.source} lacks {listing(absent)} and has the unknown columns [{listing(unknown)}]. Correct any "
            "misspelt name, or list the columns that are no source with --ignore."
        )
    if absent:
        warnings.warn(f"There is no column for {listing(absent)}, which counts as missing in every row.", stacklevel=2)


def _naming(declared: Mapping[str, str]) -> Any:
    return lambda key: key in declared or key.rpartition(".")[0] in declared or key.partition(".")[0] in declared


def _ignored(frame: pd.DataFrame, names: Sequence[str], *, strict: bool) -> list[str]:
    found = {name: [h for h in frame.columns if _naming({key_of(name): name})(key_of(h))] for name in names}
    for name in found:
        if strict and not found[name]:
            require(frame, name, "The table")
    return [header for headers in found.values() for header in headers]


def _layout(headers: pd.Index, declared: Mapping[str, str]) -> dict[str, dict[Any, str]]:
    """Return the header of each field of each source. Letter case does not part one source's columns."""
    layout = {}
    for key, fields in group_headers(
        pd.Index([header.lower() for header in headers]), [n.lower() for n in declared.values()]
    ).items():
        own = {
            None if name is None else headers[at][len(key) + 1 :].strip(): headers[at] for name, at in fields.items()
        }
        layout[declared.get(key_of(key), next(iter(own.values()))[: len(key)].strip())] = own
    return layout


def _is_identifier(column: pd.Series, cells: Cells) -> bool:
    """Tell an identifier by its name, or by values that no reading would have: all different words, or a counter."""
    if ID_HEADER.fullmatch(key_of(column.name)) or re.search(r"[a-z]I[Dd]$", str(column.name)):
        return True
    text = as_text(column)
    text = text[text != ""]
    if len(text) < _ENOUGH_TO_TELL or text.nunique() < 0.95 * len(text):
        return False
    if not cells.is_numeric(column) or text.str.fullmatch(r"0\d+").any():
        return True
    if not text.str.fullmatch(r"\d{1,18}").all():
        return False
    numbers = text.astype("int64")
    return bool(numbers.max() - numbers.min() < 2 * len(numbers) and text.is_unique) or bool(
        numbers.is_monotonic_increasing and text.is_unique
    )


def read_group(frame: pd.DataFrame, group: str | None, cells: Cells) -> pd.Series | None:
    return None if group is None else pd.Series(cells.words(frame[group], {}, labels=True), frame.index, object)


def read_target(
    frame: pd.DataFrame, target: str, layout: Mapping[str, dict[Any, str]], cells: Cells, spellings: dict[str, Any]
) -> pd.Series:
    labels = pd.Series(cells.words(frame[target], spellings, labels=True), frame.index, object)
    doubtful = DOUBTFUL_WORDS.intersection(spellings) - cells.kept - {key_of(f) for own in layout.values() for f in own}
    whole = {key: int(key) for key in spellings if re.fullmatch(r"0|-?[1-9]\d{0,17}", key)}
    if len(whole) > 1 and len(whole) + len(doubtful) == len(spellings):
        labels = pd.Series([whole.get(key_of(label)) for label in labels], frame.index, object)
        spellings.clear()
        spellings |= whole
    elif (
        len(spellings) > _ENOUGH_TO_TELL
        and cells.is_numeric(frame[target])
        and any(re.search("[.,]", key) for key in spellings)
    ):
        raise ValueError(f"The target {target!r} is continuous, but a fusion needs classes. Put its values in bins.")
    for word in doubtful.intersection(spellings):
        for header in (header for own in layout.values() for header in own.values() if cells.is_numeric(frame[header])):
            if (as_text(frame[header]).str.lower() == word).any():
                raise ValueError(
                    f"{show(spellings[word])} marks missing values in {header!r}, but also appears in the target. Say "
                    f"--missing {spellings[word]} for no label, or --keep {spellings[word]} for a class."
                )
    return labels


def _holds_words(column: pd.Series, declared: Source | None, cells: Cells, classes: Mapping[str, Any]) -> bool:
    if isinstance(declared, Measurement | Scores | Features):
        return False
    if not cells.is_numeric(column):
        return True
    keys = {key_of(text) for text in as_text(column).unique()[:1000]} - cells.missing
    votes = bool(keys) and keys <= classes.keys()
    return votes or (isinstance(declared, Category) and not all(re.fullmatch(r"[-+\d.,]+", key) for key in keys))


def _numbers(frame: pd.DataFrame, own: Mapping[Any, str], cells: Cells, spellings: Mapping[str, Any]) -> Any:
    if len(own) == 1:
        return pd.Series(cells.numbers(frame[next(iter(own.values()))]), frame.index)
    values = np.column_stack([cells.numbers(frame[header]) for header in own.values()])
    if all(name == f"#{position}" for position, name in enumerate(own)):
        return pd.DataFrame(values, frame.index)
    return pd.DataFrame(values, frame.index, [spellings.get(key_of(name), name) for name in own])
