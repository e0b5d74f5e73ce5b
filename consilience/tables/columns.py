"""Decide which columns are sources, and which of them form one source together."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from consilience.tables.cells import Cells, Column
from consilience.tables.headers import is_id_name
from consilience.tables.spelling import NESTED, key_of, name_key, no_and_yes

#: The header of each field of each source. A source of one column has the field None.
Layout = dict[str, dict[str | None, str]]
Columns = Mapping[str, Column]

ANSWER_FIELDS = {"answer", "confidence"}
IDS, DATES, NOTES, EMPTY, FOLD = "names the rows", "dates or times", "free text", "empty", "a fold"
# With fewer rows than this, even a real source may have all different values, as an id does.
MIN_ROWS_TO_JUDGE = 20
# The most distinct values in a column of votes, and the most raters whose columns share a prefix.
FEW_VALUES = 12
_NAME_IF_DISTINCT = re.compile(
    r"(.* )?(item|case|sample|specimen|patient|subject|participant|record|key|name|file|no|nr|number|code|barcode|"
    r"accession|serial)|#"
)
_DATE_NAME = re.compile(r"(.* )?(date|datetime|timestamp|dob)|date .*")
_NOTE_NAME = re.compile(r"(.* )?(notes|comments?|remarks?|memo|description)|note")
_FOLD_NAME = re.compile(r"(.* )?((k|cv)?fold( (no|number|index|idx))?|split)")
_COUNT_NAME = re.compile(r"n|counts?|freq|frequency|total|wt|weights?|cases|num|number|(n|no|number) of .*")
_WITH_UNIT = r"-?\d+(?:[.,]\d+ ?| )[A-Za-zµμ°€£$][^ ]{0,7}|-?\d+°[CF]?|[€£$] ?-?\d[\d.,]*"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[+-]\d\d:?\d\d)?"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{{4}})|\d\d?\.?[ -]{_MONTH}[ -]\d{{2,4}}|"
    rf"{_MONTH} \d\d?,? \d{{4}}"
)


def declared_layout(headers: Iterable[str], names: Collection[str]) -> Layout:
    """Find the columns of the sources with these `names`. A name may itself hold dots."""
    headers = list(headers)
    layout: Layout = {}
    for key in (str, key_of, name_key):
        wanted = {key(name): name for name in names if name not in layout}
        for header in list(headers):
            if (name := wanted.pop(key(header), None)) is not None:
                layout[name] = {None: header}
                headers.remove(header)
    wanted = {name_key(name): name for name in names if name not in layout}
    for header in headers:
        cuts = [at for at, letter in enumerate(header) if letter == "." and name_key(header[:at]) in wanted]
        if cuts:
            layout.setdefault(wanted[name_key(header[: cuts[-1]])], {})[header[cuts[-1] + 1 :].strip()] = header
    return layout


def ignored_headers(frame: pd.DataFrame, names: Collection[str]) -> list[str]:
    """Return the columns that `names` refer to: by header, by source, or by their header before a join."""
    in_files = [
        own[h] for own in frame.attrs.get("files", {}).values() for h in headers_of(declared_layout(own, names))
    ]
    return [*headers_of(declared_layout(frame.columns, names)), *in_files]


def headers_of(layout: Layout) -> list[str]:
    return [header for fields in layout.values() for header in fields.values()]


def guessed_layout(columns: Columns, cells: Cells, classes: Collection[str], whole_names: Collection[str]) -> Layout:
    """Group the columns that share a prefix before a dot into one source, if together they form a vector."""
    layout: Layout = {}
    dotted = [header for header in columns if re.search(r".\.\S", header) and header not in whole_names]
    taken = set(map(key_of, columns))
    for headers in _grouped(dotted, lambda header: header.rpartition(".")[0]):
        fields = {key_of(header.rpartition(".")[2]) for header in headers}
        of_classes = len(fields) > 1 and fields == set(map(key_of, classes))
        is_one = fields == ANSWER_FIELDS or (of_classes and _is_vector([columns[h] for h in headers], cells, classes))
        if is_one and key_of(headers[0].rpartition(".")[0]) not in taken:
            layout |= _one_source(headers)
    grouped = set(headers_of(layout))
    for headers in _grouped([h for h in dotted if h not in grouped], lambda header: header.partition(".")[0]):
        source = _one_source(headers)
        is_free = taken.union(map(key_of, layout)).isdisjoint(map(key_of, source))
        if is_free and _is_vector([columns[header] for header in headers], cells, classes):
            layout |= source
    grouped = set(headers_of(layout))
    return layout | {header: {None: header} for header in columns if header not in grouped}


def _grouped(headers: list[str], stem: Callable[[str], str]) -> list[list[str]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key_of(stem(header))].append(header)
    return list(groups.values())


def _one_source(headers: list[str]) -> Layout:
    """Name a source after the dotted prefix that all its headers share. The rest of each header is the field."""
    parts = [header.split(".") for header in headers]
    shared, most = 0, min(map(len, parts)) - 1
    while shared < most and len({key_of(own[shared]) for own in parts}) == 1:
        shared += 1
    fields: dict[str | None, str] = {".".join(own[shared:]).strip(): ".".join(own) for own in parts}
    return {".".join(parts[0][:shared]).strip(): fields}


def _is_vector(columns: list[Column], cells: Cells, classes: Collection[str]) -> bool:
    """Return whether numeric columns form one vector, rather than each being a separate vote."""
    if not all(map(cells.is_numeric, columns)):
        return False
    if (is_list := all(re.search(r"\.#\d+$", column.name) for column in columns)) or len(columns) < 2:
        return is_list
    if any(len(column.texts) > max(FEW_VALUES, len(classes) + FEW_VALUES) for column in columns):
        return True
    values = set().union(*map(cells.vocabulary, columns))
    if values <= {"0", "1"} and np.sum([own.matches(r"1(\.0*)?")[own.codes] for own in columns], axis=0).max() <= 1:
        return True  # The columns are a one-hot encoding.
    if not classes:
        return not all(re.fullmatch(r"-?\d+", value) for value in values)
    values.discard("-1")
    are_classes = values <= set(classes) or (values == {"0", "1"} and no_and_yes(classes))
    return not (are_classes and len(columns) <= FEW_VALUES)


def role_of(column: Column, cells: Cells) -> str | None:
    """Return the reason why a column is not a source, or None if it may be one."""
    name, filled = name_key(column.name), ~cells.missing_texts(column)
    rows = int(column.counts[filled].sum())
    if not (column.texts != "").any():
        return EMPTY
    if is_id_name(column.name):
        return IDS
    if (column.texts == NESTED).any():
        cells.journal.problem(
            f"column {column.name!r} holds several records or lists in a cell. Leave it out with --ignore or, if each "
            f"record of a JSON list is an answer, use --long ITEM,{column.name}.SOURCE,{column.name}.ANSWER."
        )
    if _FOLD_NAME.fullmatch(name) and len(column.texts) <= 2 * FEW_VALUES:
        return FOLD
    dates = column.counts[column.matches(f"(?i)(?:{_DAY})(?:[ t,]+{_TIME})?|{_TIME}")].sum()
    if _DATE_NAME.fullmatch(name) or 2 * dates > rows:
        return DATES
    is_distinct, is_numeric = filled.sum() >= 0.95 * rows, cells.is_numeric(column)
    sentences = column.counts[column.matches(r"(?:\S+\s+){3,}\S+")].sum()
    if not is_numeric and (
        _NOTE_NAME.fullmatch(name) or (2 * sentences > rows and 2 * filled.sum() > rows >= FEW_VALUES)
    ):
        return NOTES
    with_unit = column.matches(_WITH_UNIT)
    if not is_numeric and with_unit.sum() > FEW_VALUES and 2 * column.counts[with_unit].sum() > rows:
        cells.refuse(
            column, with_unit, "a number with its unit. Move the unit to the header, or use --kind or --ignore"
        )
        return None
    is_whole = column.counts[column.matches(r"\d+")].sum() >= 0.9 * rows
    if is_distinct and rows > 2 and (is_whole or not is_numeric) and _NAME_IF_DISTINCT.fullmatch(name):
        return IDS
    if not is_distinct or rows < MIN_ROWS_TO_JUDGE:
        return None
    return IDS if not is_numeric or (is_whole and _numbers_name_rows(column)) else None


def _numbers_name_rows(column: Column) -> bool:
    """Return whether distinct whole numbers are ids: padded with zeros, or nearly consecutive."""
    digits = column.plain[column.matches(r"\d+")]
    numbers, widths = digits.astype(float), digits.str.len()
    spread = (numbers.max() - numbers.min()) / len(numbers)
    if digits.str.match(r"0\d").any() or spread < (2 if numbers.min() <= 1 else 1.1):
        return True
    if spread < 2 or widths.min() == widths.max() >= 5:
        warnings.warn(
            f"The column {column.name!r} is read as a source, but its whole numbers all differ. "
            "If it identifies the rows, name it with --id.",
            stacklevel=2,
        )
    return False


def ask_about_counts(columns: Columns, labels: pd.Series | None, cells: Cells) -> None:
    """Ask for --weight if the table seems to list each pattern of answers once, with a column of counts."""
    candidates = [own for own in columns.values() if len(own.texts) > 2 and own.matches(r"\d+(\.0*)?").all()]
    if not candidates or len(columns) < 3:
        return
    counts = max(candidates, key=lambda own: (bool(_COUNT_NAME.fullmatch(name_key(own.name))), len(own.texts)))
    patterns = pd.DataFrame({header: own.codes for header, own in columns.items() if own is not counts})
    patterns[counts.name] = 0 if labels is None else pd.factorize(labels)[0]
    sizes = patterns.nunique()
    if sizes.max() > FEW_VALUES or patterns.duplicated().any():
        return
    hint = (
        f"every row is a different pattern, so {counts.name!r} seems to count them. Use --weight {counts.name} if it "
        f"does, or --kind {counts.name}=measurement if it is a source."
    )
    # With very many possible patterns, all rows may differ by chance (the birthday bound).
    unlikely = len(patterns) ** 2 >= 2 * np.prod(sizes.to_numpy(float))
    if _COUNT_NAME.fullmatch(name_key(counts.name)) and (unlikely or "weight" not in name_key(counts.name)):
        cells.journal.problem(hint)
    elif unlikely:
        warnings.warn(f"In {cells.source}, {hint}", stacklevel=2)
