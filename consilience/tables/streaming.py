"""Read a table of new rows, chunk by chunk, as the `X` of a fitted fusion."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import consilience as cs
from consilience.core.numerics import Booleans, Integers
from consilience.core.wording import listing, require_known
from consilience.models.crowds.roster import crowd_names
from consilience.tables import crowds, strays, values
from consilience.tables.cells import Cells, Column
from consilience.tables.columns import Columns, Layout, declared_layout, headers_of, ignored_headers
from consilience.tables.headers import find, is_id_name, require
from consilience.tables.labels import read_listed_labels
from consilience.tables.layouts import Request, read_rows
from consilience.tables.spelling import (
    MINUS_SIGNS,
    WORDS_FOR_NONE,
    WORDS_FOR_UNKNOWN,
    as_text,
    has_long_integers,
    name_key,
)
from consilience.tables.timing import Timing, TimingReader

if TYPE_CHECKING:
    from consilience.models.fusion import Fusion

Sources = Mapping[str, "cs.Source"]


@dataclass(frozen=True)
class NewRows:
    """A chunk of rows: their sources, their ids if any, and the columns that are `carried` over to the answers."""

    X: Any
    ids: pd.Series | None
    carried: pd.DataFrame | None = None
    timing: Timing | None = None
    #: Each row's rank among those to label, from 1, or 0 if it was not chosen.
    to_label: Integers | None = None


def read_new(request: Request, fusion: "Fusion | cs.NumberFusion", carry: Sequence[str] = ()) -> Iterator[NewRows]:
    """Yield each chunk of rows, with its values spelt as the `fusion` knows them."""
    notes, sources = getattr(fusion, "table_", {}), _sources(fusion)
    request = _as_in_training(request, fusion)
    if crowd_names(sources):
        request = replace(request, crowds={}, is_crowd=lambda *_: True)
    cells, layout = request.cells(), Layout()
    classes = _classes_by_key(fusion, cells)

    def is_source(key: str) -> bool:
        return bool(declared_layout([key], sources))

    for frame in read_rows(request, is_source, notes.get("target"), notes):
        if not layout:
            clock = TimingReader.of(frame, request, cells, notes)
            timed = clock.headers if clock else []
            identifier, layout, carried = _arrangement(frame, request, sources, notes, carry, timed)
        columns = {header: Column(frame[header]) for header in frame}
        long = crowds.renamed(request.crowds, sources)
        if not long and (stray := _strays(frame, columns, identifier, layout, sources, cells)).any():
            # Without ids, answers are matched to rows by position, so a stray row is blanked and not dropped.
            frame = frame[~stray] if identifier else frame.mask(pd.Series(stray, frame.index), axis=0)
            columns = {header: Column(frame[header]) for header in frame}
        cells.survey([columns[header] for header in headers_of(layout)], frame.attrs.get("decimal", "."))
        X = {
            name: _readings({key: columns[header] for key, header in own.items()}, sources[name], classes, cells)
            for name, own in layout.items()
        }
        for name, answers in long.items():
            crowd: Any = sources[name]
            spelt = _readings({None: Column(answers["answer"])}, crowd, classes, cells)
            X[name] = crowds.grouped_by_item(answers, spelt, frame.index, crowd.raters_)
        timing = clock.read(frame).holding(layout, request.held) if clock else None
        cells.journal.stop_at_problems(cells.source)
        if len(frame):
            yield NewRows(X, as_text(frame[identifier]) if identifier else None, frame[carried], timing)


def read_new_labels(column: pd.Series, request: Request, fusion: "Fusion") -> pd.Series:
    """Return each row's class as the `fusion` spells it, or None. An unknown class is an error."""
    cells = _as_in_training(request, fusion).cells()
    complaint = f"which is none of the model's classes, {listing(fusion.classes_)}"
    labels = read_listed_labels(Column(column), cells, _classes_by_key(fusion, cells), complaint)
    cells.journal.stop_at_problems(cells.source)
    return labels


def _sources(fusion: "Fusion | cs.NumberFusion") -> Sources:
    return dict.fromkeys(fusion.sources_, cs.Measurement()) if isinstance(fusion, cs.NumberFusion) else fusion.sources_


def _as_in_training(request: Request, fusion: "Fusion | cs.NumberFusion") -> Request:
    """Add the --missing and --case with which the training table was read."""
    notes, dialect = getattr(fusion, "table_", {}), request.dialect
    missing = (*dialect.missing, *notes.get("missing", ()))
    return replace(request, dialect=replace(dialect, missing=missing, case=dialect.case or notes.get("case")))


def _classes_by_key(fusion: "Fusion | cs.NumberFusion", cells: Cells) -> dict[str, Any]:
    """Return every name that a label or vote may have, at any level of a hierarchy."""
    if isinstance(fusion, cs.NumberFusion):
        return {}
    coarse = hierarchy.coarse_names if (hierarchy := fusion.model_.hierarchy) else ()
    return {cells.key(name): name for name in [*fusion.classes_.tolist(), *coarse]}


def _arrangement(
    frame: pd.DataFrame, request: Request, sources: Sources, notes: Any, carry: Sequence[str], timed: list[str]
) -> tuple[str | None, Layout, list[str]]:
    """Return the header of the id, the sources' headers, and the headers to carry, which include the `timed`."""
    cells = request.cells()
    if request.identifier and "whole_names" not in frame.attrs:
        identifier: str | None = require(frame, request.identifier, cells.source)
    else:
        identifier = frame.attrs.get("id") or find(frame, notes.get("id"))
    known = set(map(name_key, notes.get("other_columns", ())))
    ignored = ignored_headers(frame, request.ignore)
    no_sources = {identifier, *ignored, *timed, *frame.attrs.get("key", ()), *notes.get("other_columns", ())}
    rest = [header for header in frame if header not in no_sources]
    layout = declared_layout(rest, sources)
    used = set(headers_of(layout))
    unknown = [header for header in rest if header not in used and name_key(header) not in known]
    identifier = identifier or next((h for h in unknown if is_id_name(h) and (as_text(frame[h]) != "").any()), None)

    asked = declared_layout(frame.columns, carry)
    if list(carry) == ["all"] and not asked:
        wanted = set(frame.columns)
    else:
        wanted = {*headers_of(asked), *(require(frame, name, cells.source) for name in carry if name not in asked)}
    unknown = [h for h in unknown if h != identifier and not re.fullmatch(r"column \d+", h)]
    given = [*layout, *crowds.renamed(request.crowds, sources)]
    _check_names([h for h in unknown if h not in headers_of(asked)], given, sources, cells)
    wanted |= {find(frame, name) for name in notes.get("carried", ())}.difference(ignored).union(timed)
    return identifier, layout, [header for header in frame if header in wanted and header != identifier]


def _check_names(unknown: list[str], given: list[str], sources: Sources, cells: Cells) -> None:
    absent = [name for name in sources if name not in given]
    require_known(given, sources, noun="source", where="A long table's file")
    if not given and crowd_names(sources):
        raise ValueError("This model takes one answer a row. Name the columns with --long ITEM,RATER,ANSWER.")
    if not given or (absent and unknown):
        raise ValueError(
            f"{cells.source} lacks {listing(absent)} and has the unknown columns [{listing(unknown)}]. Correct any "
            "misspelt name, or list the columns that are not sources with --ignore."
        )
    if absent:
        warnings.warn(f"There is no column for {listing(absent)}, which counts as missing in every row.", stacklevel=2)
    if unknown:
        cells.journal.remark(f"Not sources of this model: {listing(unknown)}.")


def _strays(
    frame: pd.DataFrame, columns: Columns, identifier: str | None, layout: Layout, sources: Sources, cells: Cells
) -> Booleans:
    """Mark the rows that are not samples, and record why."""
    ids, worded, numeric = columns.get(identifier or ""), list[Column](), list[Column]()
    for name, own in layout.items():
        fields = {key: columns[header] for key, header in own.items()}
        vote = values.vote_column(fields) if _known_values(sources[name]) is not None else None
        worded += filter(None, [vote])
        numeric += [column for column in fields.values() if column is not vote]
    totals = strays.totals(columns[frame.columns[0]], ids, cells)
    kinds = {"of totals": totals, "of units or notes": strays.units(numeric, worded, ids, cells) & ~totals}
    if ids is not None:
        unnamed = (ids.texts == "").to_numpy(bool)[ids.codes] & ~kinds["of units or notes"] & ~totals
        if unnamed.any():
            meant = MINUS_SIGNS | WORDS_FOR_NONE | WORDS_FOR_UNKNOWN
            kinds["with no id and no reading"] = unnamed & strays.unread([*numeric, *worded], cells, meant)
    for reason, rows in kinds.items():
        cells.journal.skipped(reason, frame.index[rows])
    return np.any(list(kinds.values()), axis=0)


def _known_values(source: "cs.Source") -> Sequence[Any] | None:
    """Return the values that a source knows, or None if it takes any number."""
    return source.known_values() or (None if source.ordered else source.states_)


def _readings(fields: values.Fields, source: "cs.Source", classes: Mapping[str, Any], cells: Cells) -> Any:
    known, column, words = _known_values(source), values.vote_column(fields), None
    if known is not None and column is not None:
        # A source of the user's own may turn numbers into states with names.
        takes_words = source.known_values() is not None and (
            any(type(v) not in (int, float) for v in known) or has_long_integers(known)
        )
        if takes_words or cells.non_numbers(column.untyped).any():
            spellings = {cells.key(value): value for value in known}
            words = cells.words(column, values.yes_or_no_as(spellings) | spellings, spellings)
    known_fields = getattr(source, "_fields", None)
    return values.readings(fields, words, cells, {cells.key(f): f for f in known_fields} if known_fields else classes)
