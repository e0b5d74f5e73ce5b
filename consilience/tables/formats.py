"""Read a table file as cells under their headers. Text is not interpreted here, but in `cells`."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from consilience.core.numerics import Booleans
from consilience.core.wording import listing
from consilience.tables import typed_formats
from consilience.tables.cells import Dialect
from consilience.tables.headers import Expected, Rows, find_header, is_id_name, require_names, tidy_names
from consilience.tables.journal import Journal
from consilience.tables.records import read_json
from consilience.tables.spelling import as_text, cased_key_of, key_of

# The header is looked for in this many rows, and the encoding judged from this many bytes.
_HEAD_ROWS, _HEAD_BYTES = 100, 2**21
_CHUNK_CELLS = 2**19
_SEPARATORS = ",;\t| "
_ENDINGS = {"Parquet": "parquet|pq", "netCDF": "nc4?", "NumPy": "np[yz]", "Excel": "xls[xmb]?|ods"}
_OTHER_FORMATS = {"Stata": "dta", "SPSS": "z?sav", "SAS": "sas7bdat|xpt", "R": "rd[as]|rdata", "MATLAB": "mat"}
_OTHER_FORMATS |= {"pickle": "pkl|pickle|joblib", "Feather": "feather|arrow", "HDF5": "h5|hdf5?", "SQLite": "sqlite3?"}
_OTHER_FORMATS |= {name: name.lower() for name in ("ARFF", "YAML", "YML", "TOML", "XML", "HTML", "PDF", "RTF", "MD")}


def name_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def require_applicable(dialect: Dialect, paths: Sequence[Path]) -> None:
    """Refuse an option that applies to the format of none of the files."""
    formats = set(map(_format_of, paths))
    for option, takers in {"sheet": ["Excel"], "encoding": ["text"], "header": ["text", "Excel"]}.items():
        if getattr(dialect, option) and formats.isdisjoint(takers):
            raise ValueError(
                f"--{option} goes with {' and '.join(takers)} files, and {paths[0]} is not one. Leave it out."
            )


def _format_of(path: Path) -> str:
    named = (name for name, endings in _ENDINGS.items() if re.fullmatch(endings, path.suffix[1:].lower()))
    return "Parquet" if path.is_dir() else next(named, "text")


def read_whole(path: Path, expected: Expected, dialect: Dialect) -> pd.DataFrame:
    """Read a small table at once, without reporting skipped rows."""
    journal = Journal()
    chunks = list(read_chunks(path, expected, dialect, journal))
    return join_chunks(chunks, journal) if chunks else pd.DataFrame()


def join_chunks(chunks: Sequence[pd.DataFrame], journal: Journal) -> pd.DataFrame:
    """Concatenate the chunks of one file, without the empty rows."""
    frame = pd.concat(chunks)
    frame.attrs, empty = chunks[0].attrs, is_empty(frame)
    journal.skipped("with nothing in it", frame.index[empty])
    return frame[~empty]


def read_chunks(path: Path, expected: Expected, dialect: Dialect, journal: Journal) -> Iterator[pd.DataFrame]:
    """Yield the rows in chunks, indexed by their number in the file.

    A frame's `attrs` may hold `decimal`, the mark that the format makes likely, and `id`, a column that names the rows.
    """
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a pipe or a device, but a table is read more than once. Save it as a file first.")
    if (kind := _format_of(path)) in typed_formats.READERS:
        frames = typed_formats.READERS[kind](path, _CHUNK_CELLS)
    else:
        frames = (_workbook if kind == "Excel" else _text)(path, expected, dialect, journal)
    try:
        for frame in frames:
            frame.columns = tidy_names(frame.columns, cased_key_of if dialect.case == "matters" else key_of, path)
            repeats = _rows_of(frame, list(frame.columns))
            journal.skipped("like the header", frame.index[repeats])
            yield frame[~repeats] if repeats.any() else frame
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {getattr(error, 'encoding', 'readable')} text. Name its --encoding."
        ) from error
    except (pa.ArrowException, BadZipFile, CalamineError, EOFError, LookupError, OSError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {str(error).strip().splitlines()[0]}") from error


def is_empty(frame: pd.DataFrame) -> Booleans:
    return _rows_of(frame, [""] * frame.shape[1])


def _rows_of(frame: pd.DataFrame, texts: list[str]) -> Booleans:
    """Mark the rows that hold exactly these texts. A row of numbers is never taken for a header."""
    same = np.full(len(frame), not all(map(str.isdecimal, texts)))
    for at, text in enumerate(texts):
        if not same.any():
            break
        cells, text = frame.iloc[:, at], "" if text == f"column {at + 1}" else text
        if cells.dtype.kind in "fiu":
            same &= cells.isna().to_numpy() & (text == "")
        else:
            same[same] = (as_text(cells[same]) == text).to_numpy(bool)
    return same


def _names_and_start(
    rows: Rows, position: int, expected: Expected, dialect: Dialect, journal: Journal, path: Path
) -> tuple[list[str], int]:
    """Return the names of the columns, and how many rows come before the data."""
    journal.skipped("above the table", [at + 1 for at in range(position) if any(map(str.strip, rows[at]))])
    if dialect.header:
        if len(dialect.header) != len(rows[position]):
            raise ValueError(f"--header has {len(dialect.header)} names, but {path} has {len(rows[position])} columns.")
        is_in_file = list(map(key_of, rows[position])) == list(map(key_of, dialect.header))
        return list(dialect.header), position + 1 if is_in_file else position
    require_names(rows[position:], expected, path)
    return list(rows[position]), position + 1


def _text(path: Path, expected: Expected, dialect: Dialect, journal: Journal) -> Iterator[pd.DataFrame]:
    """Read delimited text or JSON, detecting the encoding, the separator and the header."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        head = file.read(_HEAD_BYTES) + file.readline(_HEAD_BYTES)
    text = head.decode(encoding := dialect.encoding or json.detect_encoding(head), errors="ignore")
    _require_text(path, text[:4096])
    if re.search(r"(?i)\.(nd)?jsonl?(\.gz)?$", path.name) or re.match(r'[\s\[]*\{\s*"[^"]*"\s*:|\s*\[\s*\[', text):
        if dialect.header:
            raise ValueError(f"{path} is JSON, which names its own columns. Leave out --header.")
        yield from read_json(partial(opener, path, "rt", encoding=encoding), text, path, expected, _CHUNK_CELLS)
        return
    # A sample of whole lines and of even length splits no character, in UTF-8 or in UTF-16.
    sample = head[:-1] if len(head) >= _HEAD_BYTES and len(head) % 2 else head
    text = head.decode(encoding := dialect.encoding or _encoding(sample, path), errors="ignore")
    tried = {mark: list(islice(_parsed(io.StringIO(text, newline=""), mark), _HEAD_ROWS)) for mark in _SEPARATORS}
    headers = {mark: header for mark, rows in tried.items() if (header := find_header(rows, expected))}
    if " " in headers and not _is_spaced(tried[" "][headers[" "].position :]):
        del headers[" "]
    if not headers:
        raise ValueError(f"{path} is empty.")
    separator = max(headers, key=lambda mark: headers[mark].merit(mark, len(dialect.header)))
    names, done = _names_and_start(tried[separator], headers[separator].position, expected, dialect, journal, path)
    notes: dict[str, Any] = {"decimal": None if separator == ";" else "."}
    if _has_row_names(names, tried[separator][done:], separator, path):
        names, notes["id"] = ["", *names], "column 1"
        journal.remark("The first column has no header, so it is taken to name the rows.")
    with opener(path, "rt", encoding=encoding, newline="") as file:
        rows = islice(_whole_rows(file, separator, path), done, None)
        while chunk := list(islice(rows, max(_CHUNK_CELLS // len(names), 1))):
            frame = _text_frame(chunk, names, done + 1, journal, path)
            frame.attrs, done = dict(notes), done + len(chunk)
            yield frame


def _require_text(path: Path, start: str) -> None:
    """Refuse an unsupported format, recognised by its ending or by markup or control characters at the `start`."""
    ending = Path(path.name.removesuffix(".gz")).suffix[1:].lower()
    named = [name for name, endings in _OTHER_FORMATS.items() if re.fullmatch(endings, ending)]
    named += ["XML or HTML"] if re.match(r"(?i)\s*<([?!]|html|table)", start) else []
    if named or 100 * len(re.findall("[\x01-\x08\x0e-\x19]", start)) > len(start):
        raise ValueError(
            f"{path} is in a format that is not read: {named[0] if named else f'binary {ending}'.strip()}. Save it as "
            f"CSV, JSON, {', '.join(_ENDINGS)}, with that format's usual ending."
        )


def _is_spaced(rows: Rows) -> bool:
    """Return whether spaces split all rows equally, leaving no other separator in the header or at a cell's end."""
    cells = [cell for row in rows for cell in row]
    has_marks = any(set(cell) & set(",;|") for cell in rows[0]) or any(cell.endswith((",", ";", "|")) for cell in cells)
    return len({len(row) for row in rows if row}) == 1 and not has_marks


def _encoding(head: bytes, path: Path) -> str:
    matches = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=0.5)
    if not matches:
        raise ValueError(f"{path} is not text in a usual encoding. Name its --encoding.")
    # Prefer UTF-8: a table has too little prose to rank the matches, and other encodings are rarely valid UTF-8.
    return "utf-8-sig" if any("utf_8" in match.could_be_from_charset for match in matches) else matches[0].encoding


def _parsed(lines: Any, separator: str) -> Iterator[list[str]]:
    lines = ("\n" if line.startswith("```") else line for line in lines)
    if separator == " ":
        lines = (line.strip().removeprefix("# ").replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _whole_rows(file: Any, separator: str, path: Path) -> Iterator[tuple[str, ...]]:
    """Yield the rows, and detect an unclosed quote by the way it swallows an empty line that is appended here."""
    rows = map(tuple, _parsed(chain(file, ["\n"]), separator))
    last, number = next(rows), 1
    for row in rows:
        yield last
        last, number = row, number + 1
    if last:
        raise ValueError(f"Row {number} of {path} opens a quotation mark that is never closed.")


def _has_row_names(names: list[str], rows: Rows, separator: str, path: Path) -> bool:
    """Detect R's format, in which each row starts with a name that has no header."""
    rows = [row for row in rows if row]
    if len(rows) < 2 or any(len(row) != len(names) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    numbered = len({row[0] for row in rows if row[0].isdecimal()}) == len(rows) and not is_id_name(names[0])
    if numbered and (separator != "," or any(re.search(r"\d\.\d", cell) for row in rows for cell in row)):
        return True
    raise ValueError(
        f"Each row of {path} has one cell more than its header. If the first cells name the rows, start the header "
        f"with 'id{separator}'. Otherwise put quotes round any text or number that holds a {separator!r}."
    )


def _text_frame(chunk: Rows, names: list[str], first: int, journal: Journal, path: Path) -> pd.DataFrame:
    index = pd.RangeIndex(first, first + len(chunk))
    rows = pa.array(chunk, pa.list_(pa.large_string()))
    starts, lengths = rows.offsets.to_numpy()[:-1], np.diff(rows.offsets.to_numpy())
    width = max(len(names), lengths.max())
    columns = [rows.values.take(pa.array(starts + at, mask=lengths <= at)).fill_null("") for at in range(width)]
    frame = pa.table(columns, list(map(str, range(width))))
    frame = frame.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow")).set_axis(index)
    if len(columns) > len(names) and (beyond := ~is_empty(frame.iloc[:, len(names) :])).any():
        raise ValueError(
            f"Row {index[beyond][0]} of {path} has more cells than its header. Put quotes round any text or number "
            "that holds the separator."
        )
    frame = frame.iloc[:, : len(names)].set_axis(names, axis=1)
    # A blank line is not a row of the table, unless the table has one column.
    if len(names) > 1 and (blank := lengths <= 1).any():
        blank &= is_empty(frame)
        journal.skipped("with nothing in it", index[blank])
        return frame[~blank]
    return frame


def _workbook(path: Path, expected: Expected, dialect: Dialect, journal: Journal) -> Iterator[pd.DataFrame]:
    with CalamineWorkbook.from_path(path) as book:
        if dialect.sheet is not None and dialect.sheet not in book.sheet_names:
            raise ValueError(f"{path} has no sheet {dialect.sheet!r}. It has {listing(book.sheet_names)}.")
        shown = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
        merges = path.suffix.lower() != ".ods"
        sheets = {
            name: _sheet_cells(book.get_sheet_by_name(name, load_merged_cells=merges), merges)
            for name in (shown if dialect.sheet is None else [dialect.sheet])
        }
        passed = [name for name in book.sheet_names if name not in shown]
    heads = {name: [list(map(str, row)) for row in cells[:_HEAD_ROWS]] for name, cells in sheets.items()}
    headers = {name: header for name, rows in heads.items() if (header := find_header(rows, expected))}
    if not headers:
        hint = f" Its hidden sheets, {listing(passed)}, need --sheet." if passed else ""
        raise ValueError(f"{path} is empty.{hint}")
    best = max(header.evidence for header in headers.values())
    name, *others = (name for name, header in headers.items() if header.evidence == best)
    if others:
        raise ValueError(f"{path} has tables in the sheets {listing([name, *others])}. Choose one with --sheet.")
    passed += [other for other in headers if other != name]
    if dialect.sheet is None and passed:
        journal.remark(f"Read the sheet {name!r}, and passed over {listing(passed)}.")
    names, start = _names_and_start(heads[name], headers[name].position, expected, dialect, journal, path)
    yield pd.DataFrame(sheets[name][start:], pd.RangeIndex(start + 1, len(sheets[name]) + 1), names, object)


def _sheet_cells(sheet: Any, merges: bool) -> list[list[Any]]:
    """Return the cells in their types, with errors as the text that a CSV would have, and merged cells filled."""
    cells = [list(map(_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if merges else ():
        if top < len(cells) and left < len(cells[top]):
            # Cells that are merged along one row from the table's left edge are a title or footnote, and stay one cell.
            width = 1 if top == bottom and left == sheet.start[1] else min(right + 1, len(cells[top])) - left
            cells += [[""] * len(cells[top]) for _ in range(len(cells), min(bottom + 1, len(cells) + _HEAD_ROWS))]
            for row in cells[top : bottom + 1]:
                row[left : left + width] = [cells[top][left]] * width
    return cells


def _cell(value: Any) -> Any:
    if isinstance(value, CellError):
        return value.value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
