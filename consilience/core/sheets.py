"""Write tables as JSON, CSV or workbooks. A spreadsheet never takes their text for a formula."""

import datetime
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
from pyarrow import csv

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1
# A sheet keeps 15 digits of a number. Its calendar starts in 1900, and is wrong in that year.
_LARGEST_WHOLE, _FIRST_YEAR = 10**15 - 1, 1901
# A number, or a test result such as ++, cannot call a function, and so needs no escaping.
_HARMLESS = r"[+-]?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?%?|[+-]+|\+/-"


def write_csv(parts: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write a table chunk by chunk. Text that looks like a formula gets a leading apostrophe."""
    for number, part in enumerate(parts):
        headers = _escaped(part.columns.to_series()).to_pylist()
        table = pa.table([_escaped(column) for _, column in part.items()], headers)
        csv.write_csv(table, file, csv.WriteOptions(include_header=number == 0))


def _escaped(values: pd.Series) -> Any:
    if values.dtype.kind in "fiu":
        return pa.array(values, from_pandas=True)
    text = values.astype("string[pyarrow]")
    formula = text.str.match(r"\s*[=+\-@]|[\t\r]").fillna(False)
    if formula.any():
        text = text.mask(formula & ~text.str.fullmatch(_HARMLESS).fillna(False), "'" + text)
    return pa.array(text.mask((text == "").fillna(False)))


def write_json_lines(parts: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write a record on each line. An empty cell is null."""
    file.writelines(map(_json_lines, parts))


def write_json(parts: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write a list of records."""
    file.write(b"[")
    for number, part in enumerate(parts):
        file.write((b",\n" if number else b"\n") + _json_lines(part).rstrip().replace(b"\n", b",\n"))
    file.write(b"\n]\n")


def _json_lines(part: pd.DataFrame) -> bytes:
    options = {"force_ascii": False, "double_precision": 15, "date_format": "iso", "default_handler": str}
    filled = part.mask(part.isin([""]))
    return str(filled.to_json(orient="records", lines=True, date_unit="us", **options)).encode()


def write_workbook(parts: Iterable[pd.DataFrame], path: Path, sheet_name: str) -> None:
    """Write a table chunk by chunk. A number or date that a sheet would change becomes text."""
    from xlsxwriter import Workbook

    options = {"constant_memory": True, "remove_timezone": True, "nan_inf_to_errors": True}
    with path.open("wb") as file, Workbook(file, options) as book:
        sheet, row = book.add_worksheet(sheet_name), 0
        bold, day, moment = (
            book.add_format(style)
            for style in ({"bold": True}, {"num_format": "yyyy-mm-dd"}, {"num_format": "yyyy-mm-dd hh:mm:ss"})
        )
        sheet.freeze_panes(1, 0)
        for part in parts:
            if row + len(part) >= _SHEET_ROWS or part.shape[1] > _SHEET_COLUMNS:
                raise ValueError(
                    f"A sheet holds at most {_SHEET_ROWS - 1:,} rows and {_SHEET_COLUMNS:,} columns. Write a .csv."
                )
            if not row:
                for at, header in enumerate(part.columns):
                    sheet.set_column(at, at, max(12, len(header) + 2))
                    sheet.write_string(0, at, header, bold)
            for cells in part.astype(object).where(part.notna(), "").to_numpy().tolist():
                row += 1
                for at, cell in enumerate(cells):
                    if isinstance(cell, float) or (isinstance(cell, int) and abs(cell) <= _LARGEST_WHOLE):
                        sheet.write(row, at, cell)
                    elif isinstance(cell, datetime.date) and cell.year >= _FIRST_YEAR:
                        sheet.write_datetime(row, at, cell, moment if isinstance(cell, datetime.datetime) else day)
                    elif text := str(cell):
                        if len(text) > _CELL_CHARACTERS:
                            raise ValueError(
                                f"Column {part.columns[at]!r} has {len(text):,} characters in row {row:,}, but a cell "
                                f"holds at most {_CELL_CHARACTERS:,}. Write a .csv."
                            )
                        sheet.write_string(row, at, text)
