"""Read a training table as the `X` and `y` of a fusion."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import consilience as cs
from consilience.core.numerics import Booleans
from consilience.core.wording import listing, require_known
from consilience.tables import bookkeeping, crowds, labels, strays, unlabelled, values
from consilience.tables.cells import Cells, Column
from consilience.tables.columns import (
    EMPTY,
    IDS,
    Columns,
    Layout,
    ask_about_counts,
    declared_layout,
    guessed_layout,
    headers_of,
    ignored_headers,
    role_of,
)
from consilience.tables.headers import find, require
from consilience.tables.layouts import Request, read_rows
from consilience.tables.spelling import (
    MINUS_SIGNS,
    MISSING_WORDS,
    WORDS_FOR_NONE,
    as_text,
    has_long_integers,
    key_of,
    no_and_yes,
)
from consilience.tables.timing import Timing, TimingReader

# Numbers that instruments and surveys write for "no reading".
_PLACEHOLDERS = -9999, -999, -99, 999, 9999, 99999
_IGNORED, _UNDECLARED, _ = _NOT_CARRIED = "ignored", "not declared", EMPTY


@dataclass(frozen=True)
class Roles:
    """The roles that the user has given to columns. `kinds` are declared sources: the only ones, if `only_declared`.

    `numeric` is True if the target is a number to estimate, False if the user chose an engine for classes, and None if
    no engine was chosen.
    """

    target: str | None = None
    group: str | None = None
    weight: str | None = None
    classes: Sequence[str] = ()
    kinds: Mapping[str, "cs.Source"] = field(default_factory=dict)
    only_declared: bool = False
    numeric: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingTable:
    """The arguments for `fit`, as read from a table.

    `kinds` are the sources that were declared, or inferred from the table as a whole. `notes` record how the table was
    read. They are saved with the model, so that later files are read in the same way.
    """

    X: Any
    y: pd.Series | None
    ids: pd.Series
    groups: pd.Series | None = None
    weights: pd.Series | None = None
    timing: Timing | None = None
    classes: Any = None
    kinds: Mapping[str, "cs.Source"] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


def read_training(request: Request, roles: Roles) -> TrainingTable:
    """Read the whole table. Problems are collected in the journal, and raised together."""
    cells = request.cells()
    is_crowd = None if roles.numeric else partial(crowds.are_votes, declared=roles.kinds, cells=cells)
    request = replace(request, crowds={}, is_crowd=is_crowd)
    (frame,) = read_rows(request, lambda key: bool(declared_layout([key], roles.kinds)), roles.target)
    if not len(frame):
        raise ValueError(f"{cells.source} has a header, but no rows.")
    long = crowds.renamed(request.crowds, roles.kinds)

    # Decide the role of each column, and drop the rows that are not samples.
    named = _named_columns(frame, request, roles, cells)
    columns = {header: Column(frame[header]) for header in frame}
    apart = _set_apart(frame, columns, named, request, cells)
    free = [h for h in frame if h not in named.values() and (h not in apart or h in roles.kinds)]
    declared = declared_layout(free, roles.kinds)
    require_known(
        roles.kinds,
        [*declared, *long, *frame.columns.difference(list(named.values()), sort=False)],
        noun="column of the table",
        where="The declaration",
    )
    left_out = _left_out(columns, [*named.values(), *headers_of(declared)], apart, roles, cells)
    ids = [h for h, reason in left_out.items() if reason == IDS and h not in frame.attrs.get("key", ())]
    identifier = named.get("id") or min(ids, key=lambda header: not frame[header].is_unique, default=None)
    used = [header for header in frame if header not in (*named.values(), *left_out)]
    listed = labels.spelt_classes(roles.classes, cells)
    read = [*used, *filter(None, [named.get("target")])]
    if used and not long and (stray := _strays(columns, read, identifier, cells, listed)).any():
        frame = frame[~stray]
        columns = {header: Column(frame[header]) for header in frame}
    for header in [h for h in used if h not in headers_of(declared) and "files" not in frame.attrs]:
        if bookkeeping.is_clock(frame[header], needs_name=bool(roles.numeric)):
            left_out[header] = bookkeeping.CLOCK
            used.remove(header)
    if not (used or long):
        raise ValueError(f"{cells.source} has no column that could be a source, among {listing(frame.columns)}.")

    # Read the labels first, because the classes help to group the columns into sources.
    target, y = columns.get(named.get("target", "")), None
    if target and not roles.numeric:
        if "lifetimes" in frame.attrs:
            # The table was merged from logs.
            target = labels.without_outages(target, cells, listed)
        if not listed:
            labels.require_classes(target, cells, may_be_codes=roles.numeric is False)
        y = labels.read_listed_labels(target, cells, listed) if listed else labels.read_labels(target, cells)
    classes = listed or {cells.key(label): label for label in (() if y is None else y.dropna().unique())}
    undeclared = {header: columns[header] for header in used if header not in headers_of(declared)}
    whole_names = used if roles.numeric else frame.attrs.get("whole_names", ())
    layout = declared | guessed_layout(undeclared, cells, classes, whole_names)
    for name, own in frame.attrs.get("files", {}).items():
        # If only one column of a file is used, its source takes the file's name, as with a one-column file.
        if len(left := [h for h in own.values() if h in used]) == 1 and left[0] in layout.keys() - declared.keys():
            layout[name] = layout.pop(left[0])
    layout = dict(sorted(layout.items(), key=lambda source: used.index(next(iter(source[1].values())))))
    votes = {name: Column(answers["answer"]) for name, answers in long.items()}
    cells.survey([*(columns[header] for header in read), *votes.values()], frame.attrs.get("decimal", "."))
    if roles.numeric:
        X = {name: _numbers(name, columns[next(iter(own.values()))], cells) for name, own in layout.items()}
        y = _numbers(target.name, target, cells) if target else None
    else:
        every = Layout({name: {None: name} for name in long}) | layout
        X = _sources(every, columns | votes, roles.kinds, classes, cells, labelled=y is not None)
    X |= {name: crowds.grouped_by_item(answers, X[name], frame.index) for name, answers in long.items()}

    # Check for ambiguities, and read the remaining roles.
    if y is not None and not (listed or roles.numeric):
        fields = {key_of(name) for own in layout.values() for name in own if name}
        labels.ask_about_missing_classes(y, [columns[h] for h in used if cells.is_numeric(columns[h])], fields, cells)
    if not (roles.weight or roles.kinds or roles.numeric or frame.attrs.get("long")):
        ask_about_counts(undeclared, y, cells)
    groups = labels.read_group(frame, named.get("group"), cells)
    weights = labels.read_weights(columns[named["weight"]], cells) if "weight" in named else None
    clock = TimingReader.of(frame, request, cells)
    timing = clock.read(frame).holding(layout, request.held) if clock else None
    for name in X.keys() & {"label", "sample"}:
        mend = "use --target label" if name == "label" and y is None else "rename it"
        cells.journal.problem(f"no source can be called {name!r}: {mend}, or leave it out with --ignore {name}.")
    kinds = dict(roles.kinds)
    if (y is None or not y.count()) and not (long or roles.numeric):
        listed, kinds = unlabelled.classes_and_kinds(X, kinds, listed, cells)
    cells.journal.stop_at_problems(cells.source)

    _say_what_is_left_out(left_out | ({identifier: "the id"} if identifier else {}), cells)
    notes = {
        "id": identifier,
        "target": roles.target,
        "other_columns": [header for header in frame if header not in used],
        "carried": [h for h, reason in left_out.items() if reason not in _NOT_CARRIED and h != identifier],
        "long": list(frame.attrs.get("long", ())),
        "lifetimes": frame.attrs.get("lifetimes", {}),
        "missing": list(request.dialect.missing),
        "case": request.dialect.case,
        **(clock.notes() if clock else {}),
    }
    return TrainingTable(
        X=X,
        y=y,
        groups=groups,
        weights=weights,
        timing=timing,
        ids=as_text(frame[identifier]) if identifier else frame.index.to_series(name="row"),
        classes=list(listed.values()) or None,
        kinds=kinds,
        notes=notes,
    )


def _named_columns(frame: pd.DataFrame, request: Request, roles: Roles, cells: Cells) -> dict[str, str]:
    """Return the header of each role that has a column."""
    joined = "whole_names" in frame.attrs
    names = {"target": roles.target, "group": roles.group, "weight": roles.weight}
    names |= {"sequence": request.sequence, "time": request.time}
    names |= {"id": frame.attrs["id"] if joined else request.identifier or frame.attrs.get("id")}
    if absent := [name for name in names.values() if name and not find(frame, name)]:
        raise ValueError(
            f"{cells.source} has no column {' or '.join(map(repr, absent))}. "
            f"Its columns are {listing(frame.columns, most=12)}."
        )
    if roles.target and (as_text(frame[find(frame, roles.target)]) == "").all():
        warnings.warn(
            f"The column {roles.target!r} is empty, so the fit uses only the sources' agreement.", stacklevel=2
        )
    return {role: require(frame, name, cells.source) for role, name in names.items() if name}


def _set_apart(
    frame: pd.DataFrame, columns: Columns, named: dict[str, str], request: Request, cells: Cells
) -> dict[str, str]:
    """Return the reason for each column that is left out even if it belongs to a declared source."""
    reasons = bookkeeping.in_files(frame.attrs.get("files", {}), columns, columns.get(named.get("target", "")), cells)
    reasons |= dict.fromkeys(frame.attrs.get("clocks", ()), bookkeeping.CLOCK)
    reasons |= dict.fromkeys(frame.attrs.get("key", ()), IDS)
    for name in request.ignore:
        if not (ignored_headers(frame, [name]) or request.transposed):
            require(frame, name, cells.source)
    return reasons | dict.fromkeys(ignored_headers(frame, request.ignore), _IGNORED)


def _left_out(
    columns: Columns, settled: list[str], apart: dict[str, str], roles: Roles, cells: Cells
) -> dict[str, str]:
    """Return the reason for each column that is not a source."""
    stems = Counter(header.partition(".")[0] for header in columns if re.search(r".\.\S", header))
    reasons = {}
    for header, column in columns.items():
        if header not in settled:
            # A field of a vector is a reading, whatever its values.
            is_field = stems[header.partition(".")[0]] > 1 and cells.is_numeric(column)
            if reason := apart.get(header) or (not is_field and role_of(column, cells)):
                reasons[header] = reason
            elif roles.only_declared:
                reasons[header] = _UNDECLARED
    return reasons


def _say_what_is_left_out(left_out: dict[str, str], cells: Cells) -> None:
    by_reason: dict[str, list[str]] = {}
    for header, reason in left_out.items():
        if not (reason == EMPTY and re.fullmatch(r"column \d+", header)):
            by_reason.setdefault(reason, []).append(header)
    if by_reason:
        parts = [f"{listing(headers)} ({reason})" for reason, headers in by_reason.items()]
        cells.journal.remark(f"Not sources: {'; '.join(parts)}.")


def _strays(
    columns: Columns, used: list[str], identifier: str | None, cells: Cells, listed: Mapping[str, Any]
) -> Booleans:
    """Mark the rows that are not samples, and record why."""
    ids, own = columns.get(identifier or ""), [columns[header] for header in used]
    numeric = [column for column in own if cells.is_numeric(column)]
    worded = [column for column in own if column not in numeric]
    totals = strays.totals(next(iter(columns.values())), ids, cells) | strays.sums(numeric, worded, cells)
    units = strays.units(numeric, worded, ids, cells) & ~totals
    kept = ~(totals | units)
    rest = own if kept.all() else [Column(column.cells[kept]) for column in own]
    units[kept] = strays.unlike_the_rest(rest, ids and Column(ids.cells[kept]), cells, {*listed, *cells.kept})
    rows = own[0].cells.index
    cells.journal.skipped("of totals", rows[totals])
    cells.journal.skipped("of units or notes", rows[units])
    unread = strays.unread(own, cells, {*MINUS_SIGNS, *WORDS_FOR_NONE, *listed, *cells.kept}) & ~(totals | units)
    cells.journal.skipped("with no reading and no label", rows[unread])
    if (stray := totals | units | unread).all():
        raise ValueError(f"{cells.source} has no row with a reading.")
    return stray


def _sources(
    layout: Layout,
    columns: Columns,
    kinds: Mapping[str, "cs.Source"],
    classes: dict[str, Any],
    cells: Cells,
    *,
    labelled: bool,
) -> dict[str, Any]:
    """Read each source's columns as numbers, or as words in the spelling of the classes."""
    fields = {name: {key: columns[header] for key, header in own.items()} for name, own in layout.items()}
    votes = {name: column for name, own in fields.items() if (column := values.vote_column(own))}
    worded = {name for name, column in votes.items() if _holds_words(column, kinds.get(name), classes, cells)}
    vocabularies = {
        n: cells.vocabulary(own) for n, own in votes.items() if n in worded or len(own.texts) <= len(MISSING_WORDS)
    }
    everywhere = set().union(*(vocabularies[name] for name in worded))
    spellings = dict(classes)
    # Without labels the fit relies on agreement, so yes, TRUE and 1 must be read as the same answer.
    shared = None
    if not labelled:
        shared = no_and_yes(classes) if classes else values.common_no_and_yes(vocabularies.values())
    X = {}
    for name, own in fields.items():
        words = None
        pair = no_and_yes(vocabularies.get(name, ())) if shared else None
        if shared and pair:
            as_shared = {written: classes.get(word, word) for written, word in zip(pair, shared, strict=True)}
            words = cells.words(votes[name], as_shared, pair)
        elif name in worded:
            cells.ask_about_case(votes[name])
            for state in getattr(kinds.get(name), "states", None) or ():
                spellings.setdefault(cells.key(state), state)
            meant = values.markers_to_keep(vocabularies[name] or everywhere, classes)
            words = cells.words(votes[name], spellings, meant)
            for typo in labels.typos(pd.Series(words, votes[name].cells.index), cells, classes):
                warnings.warn(f"In the column {votes[name].name!r}, {typo}.", stacklevel=2)
        X[name] = values.readings(own, words, cells, spellings)
        if words is None:
            _warn_of_placeholders(name, X[name].to_numpy(float))
    return X


def _numbers(name: str, column: Column, cells: Cells) -> pd.Series:
    numbers = cells.numbers(column)
    _warn_of_placeholders(name, numbers)
    return pd.Series(numbers, column.cells.index)


def _holds_words(column: Column, declared: "cs.Source | None", classes: Mapping[str, Any], cells: Cells) -> bool:
    """Return whether to read a column as words rather than as numbers."""
    if declared is not None and declared.numeric:
        return False
    if not cells.is_numeric(column) or cells.missing_texts(column).all():
        return True
    if len(column.texts) > 2 * len(classes) + len(MISSING_WORDS) and declared is None:
        return False
    words = cells.vocabulary(column)
    if has_long_integers(words) and (words <= classes.keys() or (declared is not None and declared.worded)):
        return True
    is_vote = words <= classes.keys() and any(isinstance(label, str) for label in classes.values())
    return is_vote or (declared is not None and declared.worded and bool(cells.non_numbers(column).any()))


def _warn_of_placeholders(name: str, numbers: Any) -> None:
    rest = numbers[~np.isin(numbers, _PLACEHOLDERS) & np.isfinite(numbers)]
    for placeholder in _PLACEHOLDERS:
        count = (numbers == placeholder).sum()
        if count and len(rest) and max(rest.min() - placeholder, placeholder - rest.max()) > np.ptp(rest):
            warnings.warn(
                f"Source {name!r} has {placeholder} in {count:,} cells, far from its other values. If that marks a "
                f"missing value, use --missing={placeholder}.",
                stacklevel=2,
            )
