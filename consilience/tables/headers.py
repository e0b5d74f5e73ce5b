"""Find the header among the first rows of a file, and look up columns by name."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from consilience.core.wording import listing, show
from consilience.tables.spelling import key_of, name_key, tidy

#: A test of whether a cell's key is a column name that the caller expects in the header.
Expected = Callable[[str], bool]
Rows = Sequence[Sequence[str]]

ID_HEADER = re.compile(
    r"(.*[ _.-])?(id|uuid|guid|mrn)|id[ _-].*|identifier|index|row|column 1|unnamed: 0|__index_level_0__"
)


def is_id_name(header: str) -> bool:
    return bool(ID_HEADER.fullmatch(key_of(header)) or re.search(r"[a-z]I[Dd]$", header))


class Header(NamedTuple):
    """A candidate for the header row, under one choice of separator or sheet."""

    evidence: int
    width: int
    position: int

    def merit(self, separator: str, names: int) -> tuple[int, ...]:
        """Rank the candidates: by evidence, and then by position, since a wrong separator tends to skip the header."""
        return self.width == names, self.evidence, -self.position, separator != " ", self.width


def find_header(rows: Rows, expected: Expected) -> Header | None:
    """Return the first well-filled row that has an `expected` name, or else the first well-filled row."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    most = max(filled, default=0)
    full = [at for at, count in enumerate(filled) if count and 2 * count >= most and (count > 1 or most == 1)]
    if not full:
        return None
    named = [at for at in full if any(expected(key_of(cell)) for cell in rows[at])]
    at = (named or full)[0]
    # Move down one row if this one only names groups of columns, or is a data logger's longer line of metadata.
    later = rows[at + 1 :]
    is_longer = filled[at] > max(map(len, later), default=0) and any(any(map(_is_number, row)) for row in later)
    if at + 1 in full and (filled[at + 1] > filled[at] + 1 or is_longer) and not any(map(_is_number, later[0])):
        below = [key_of(cell) for cell in rows[at + 1]]
        if at + 1 in named or (not named and len(set(below)) == len(below)):
            at += 1
    lengths = Counter(len(row) for row, count in zip(rows[at:], filled[at:], strict=True) if count)
    usual = lengths.most_common(1)[0][0]
    return Header(evidence=bool(named) + (usual > 1), width=min(filled[at], usual), position=at)


def require_names(rows: Rows, expected: Expected, where: object) -> None:
    """Refuse a first row that looks like data: numbers, or words that recur below."""
    first = [key_of(cell) for cell in rows[0]]
    counts_columns = len(first) > 2 and first in ([str(start + at) for at in range(len(first))] for start in (0, 1))
    if counts_columns or any(map(expected, first)):
        return
    below = [[key_of(cell) for cell in row] for row in rows[1:]]
    below = [row for row in below if row != first or len(set(first)) < len(first)]
    like_data = [
        _is_number(cell) or any(row[at : at + 1] == [cell] for row in below) for at, cell in enumerate(first) if cell
    ]
    # The first column may hold ids, which never recur.
    if all(like_data[1:] or like_data) and (like_data[0] or re.search(r"\d", first[0])):
        raise ValueError(
            f"{where} seems to have no header: its first row is {listing(rows[0])}. Name the columns with --header, "
            "as in --header a,b,c, or add a row of names."
        )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?", cell.strip()))


def tidy_names(names: Sequence[object], key: Callable[[str], str], where: object) -> list[str]:
    headers = [tidy(str(name)) or f"column {at + 1}" for at, name in enumerate(names)]
    if (repeated := pd.Index(map(key, headers)).duplicated()).any():
        raise ValueError(f"{where} has more than one column called {show(headers[repeated.argmax()])}. Rename one.")
    return headers


def find(frame: pd.DataFrame, name: str | None) -> str | None:
    """Return the header that spells `name`, if there is one."""
    if name is None or name in frame.columns:
        return name
    return next((header for key in (key_of, name_key) for header in frame.columns if key(header) == key(name)), None)


def require(frame: pd.DataFrame, name: str, where: object) -> str:
    if (header := find(frame, name)) is None:
        raise ValueError(f"{where} has no column {show(name)}. Its columns are {listing(frame.columns, most=12)}.")
    return header
