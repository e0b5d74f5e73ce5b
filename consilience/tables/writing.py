"""Write answers in the format that the file's ending asks for."""

import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.files import replacing
from consilience.core.labelled import labels_variable
from consilience.core.sheets import write_csv, write_json, write_json_lines, write_workbook
from consilience.models.storage.file import save_rows
from consilience.tables.answers import as_table
from consilience.tables.spelling import as_text, written_out

ENDINGS = ".csv", ".xlsx", ".nc", ".json", ".jsonl"
_SHEET_DIGITS = 15


def write_answers(parts: Iterable[xr.Dataset], output: Path | None) -> None:
    """Write a result chunk by chunk. With no `output`, print it as CSV."""
    if output is None:
        write_csv(_tables(parts, written_out), sys.stdout.buffer)
    elif output.suffix.lower() == ".nc":
        save_rows(map(_with_text_carried, parts), output)
    elif output.suffix.lower() == ".xlsx":
        with replacing(output) as partial:
            write_workbook(_tables(parts, _for_sheet), partial, "answers")
    else:
        write = {".json": write_json, ".jsonl": write_json_lines}.get(output.suffix.lower(), write_csv)
        with replacing(output) as partial, partial.open("wb") as file:
            write(_tables(parts, written_out), file)


def _tables(parts: Iterable[xr.Dataset], convert: Callable[[Any], Any]) -> Iterator[pd.DataFrame]:
    """Lay out each part as a table, and `convert` the cells that it carries."""
    for result in parts:
        if "carried" in result:
            cells = np.frompyfunc(convert, 1, 1)(result["carried"].to_numpy())
            result = result.assign(carried=labels_variable(result["carried"].dims, cells))
        yield as_table(result)


def _for_sheet(cell: Any) -> Any:
    """Make a decimal a number if a sheet holds it exactly, and text otherwise."""
    if isinstance(cell, Decimal) and abs(cell) < 10**_SHEET_DIGITS and Decimal(f"{cell:.{_SHEET_DIGITS}g}") == cell:
        return float(cell)
    return written_out(cell)


def _with_text_carried(result: xr.Dataset) -> xr.Dataset:
    if "carried" not in result:
        return result
    text = pd.DataFrame(result["carried"].to_numpy(), dtype=object).apply(as_text).to_numpy(object)
    return result.assign(carried=labels_variable(result["carried"].dims, text))
