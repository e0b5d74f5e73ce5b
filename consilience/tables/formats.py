"""Read a table file as cells under their headers. Text stays text here; `cells` says what it means."""

import csv
import gzip
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
import xarray as xr
from charset_normalizer import from_bytes
from pyarrow import ArrowException, parquet
from python_calamine import CalamineError

from consilience.core.wording import listing, show
from consilience.models.inputs import table
from consilience.tables.cells import as_text, key_of, tidy

# The header is looked for in this many rows, and the encoding judged from this many bytes.
_HEAD_ROWS, _HEAD_BYTES = 100, 2**21
_CHUNK_CELLS = 2**19
_SEPARATORS = ",;\t|"
_EXCEL = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"

Expected = Callable[[str], bool]


@dataclass(frozen=True)
class Dialect:
    """What the user may say of a file, where it cannot be told."""

    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


def name_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def read_chunks(path: Path, expected: Expected, dialect: Dialect) -> Iterator[pd.DataFrame]:
    """Yield the rows in runs, indexed by their number in the file. The header is the first row with an `expected` name.

    A frame's `attrs["decimal"]` is the decimal mark that the format makes likely, if any.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    read = _parquet if suffix in (".parquet", ".pq") else _netcdf if suffix in (".nc", ".nc4") else _text
    try:
        for frame in (_excel if suffix in _EXCEL else read)(path, expected, dialect):
            yield _checked(frame, path)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {getattr(error, 'encoding', 'readable')} text. Name its --encoding."
        ) from error
    except (
        ArrowException,
        BadZipFile,
        CalamineError,
        EOFError,
        LookupError,
        OSError,
        csv.Error,
        pd.errors.ParserError,
    ) as error:
        raise ValueError(f"{path} cannot be read: {str(error).strip().splitlines()[0]}") from error


def _checked(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    frame.columns = [tidy(str(header)) or f"column {at + 1}" for at, header in enumerate(frame.columns)]
    keys = pd.Index(map(key_of, frame.columns))
    if keys.has_duplicates:
        raise ValueError(
            f"{path} has more than one column called {show(frame.columns[keys.duplicated()][0])}. Rename one."
        )
    return frame


def _header_row(rows: list[list[str]], expected: Expected) -> tuple[int, int, int]:
    """Return whether a row has an expected name, how many cells it has, and minus its position: the best sorts last.

    With no expected name, the header is the first row that is at least half as full as the fullest.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    full = [
        at for at, count in enumerate(filled) if count and 2 * count >= max(filled) and (count > 1 or max(filled) == 1)
    ]
    named = [at for at in full if any(expected(key_of(cell)) for cell in rows[at])]
    if not full:
        return -1, 0, 0
    at = (named or full)[0]
    usual = pd.Series([len(row) for row, count in zip(rows[at:], filled[at:], strict=True) if count]).mode().min()
    return int(bool(named)) + (usual > 1), min(filled[at], usual), -at


def _text(path: Path, expected: Expected, dialect: Dialect) -> Iterator[pd.DataFrame]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        head = b"".join(file.readlines(_HEAD_BYTES))
    encoding = dialect.encoding or _encoding(head, path)
    text = head.decode(encoding, errors="ignore")
    tried = {
        mark: list(islice(csv.reader(io.StringIO(text, newline=""), delimiter=mark, skipinitialspace=True), _HEAD_ROWS))
        for mark in _SEPARATORS
    }
    separator = max(tried, key=lambda mark: _header_row(tried[mark], expected)[:2])
    found, _, skipped = _header_row(tried[separator], expected)
    if found < 0:
        raise ValueError(f"{path} is empty.")
    headers = tried[separator][-skipped]
    width = max(len(row) for row in tried[separator][-skipped:])
    # One column more than the widest row catches any later row that is wider still, which pandas would cut short.
    options = {
        "sep": separator,
        "encoding": encoding,
        "skiprows": 1 - skipped,
        "names": range(width + 1),
        "dtype": "string[pyarrow]",
    }
    options |= {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True, "index_col": False}
    with pd.read_csv(path, header=None, chunksize=max(_CHUNK_CELLS // width, 1), **options) as chunks:
        for chunk in chunks:
            chunk.index += 2 - skipped
            beyond = (chunk.iloc[:, len(headers) :].fillna("") != "").any(axis=1)
            if beyond.any():
                raise ValueError(
                    f"Row {beyond.idxmax()} of {path} has more cells than its header. Put quotes round any text or "
                    f"number that holds a {separator!r}."
                )
            frame = _without_empty_rows(chunk.iloc[:, : len(headers)].set_axis(headers, axis=1))
            frame.attrs["decimal"] = None if separator == ";" else "."
            yield frame


def _encoding(head: bytes, path: Path) -> str:
    match = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=0.5).best()
    if match is None:
        raise ValueError(
            f"{path} is neither text in a usual encoding nor named as Parquet, Excel or netCDF. See --encoding."
        )
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop rows with nothing in them, and repeats of the header, such as joining two files leaves."""
    empty, header = frame, frame
    for at, name in enumerate(frame.columns):
        empty = empty[as_text(empty.iloc[:, at]) == ""]
        header = header[as_text(header.iloc[:, at]) == str(name).strip()]
    return frame.drop(empty.index.union(header.index))


def _excel(path: Path, expected: Expected, dialect: Dialect) -> Iterator[pd.DataFrame]:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    if dialect.sheet is not None and dialect.sheet not in sheets:
        raise ValueError(f"{path} has no sheet {dialect.sheet!r}. It has {listing(sheets)}.")
    names = list(sheets) if dialect.sheet is None else [dialect.sheet]
    headers = {name: _header_row(sheets[name][:_HEAD_ROWS].astype(str).to_numpy().tolist(), expected) for name in names}
    best = [name for name in names if headers[name][0] == max(headers.values())[0]]
    if headers[best[0]][0] < 0:
        raise ValueError(f"{path} is empty.")
    if len(best) > 1:
        raise ValueError(f"{path} has tables in the sheets {listing(best)}. Choose one with --sheet.")
    sheet, at = sheets[best[0]], -headers[best[0]][2]
    frame = sheet[at + 1 :].set_axis(sheet.iloc[at].astype(str), axis=1).set_axis(sheet.index[at + 1 :] + 1)
    yield _without_empty_rows(frame)


def _parquet(path: Path, expected: Expected, dialect: Dialect) -> Iterator[pd.DataFrame]:
    with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        start = 1
        for batch in file.iter_batches(max(_CHUNK_CELLS // max(len(file.schema_arrow), 1), 1), use_threads=False):
            frame = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
            yield frame.set_axis(pd.RangeIndex(start, start + len(frame)))
            start += len(frame)


def _netcdf(path: Path, expected: Expected, dialect: Dialect) -> Iterator[pd.DataFrame]:
    try:
        dataset = xr.load_dataset(path).reset_coords()
    except ValueError as error:
        raise ValueError(f"{path} is not a whole netCDF file.") from error
    frame = table(dataset.drop_vars([name for name in dataset if not dataset[name].ndim]))
    if not isinstance(frame.index, pd.RangeIndex):
        frame = frame.rename_axis("id" if "id" not in frame else frame.index.name).reset_index()
    yield frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
