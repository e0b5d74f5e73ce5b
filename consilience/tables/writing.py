"""Write answers in the format that the file's ending asks for."""

import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import xarray as xr

from consilience.core.files import replacing
from consilience.core.labelled import labels_variable
from consilience.core.sheets import write_csv, write_workbook
from consilience.models.storage.file import save_rows
from consilience.tables.answers import as_table
from consilience.tables.spelling import as_text

ENDINGS = ".csv", ".xlsx", ".nc"


def write_answers(parts: Iterable[xr.Dataset], output: Path | None) -> None:
    """Write a result that comes a run of rows at a time. With no `output`, print it as CSV."""
    if output is None:
        write_csv(map(as_table, parts), sys.stdout.buffer)
    elif output.suffix.lower() == ".nc":
        save_rows(map(_with_text_carried, parts), output)
    elif output.suffix.lower() == ".xlsx":
        with replacing(output) as partial:
            write_workbook(map(as_table, parts), partial, "answers")
    else:
        with replacing(output) as partial, partial.open("wb") as file:
            write_csv(map(as_table, parts), file)


def _with_text_carried(result: xr.Dataset) -> xr.Dataset:
    if "carried" not in result:
        return result
    text = pd.DataFrame(result["carried"].to_numpy()).apply(as_text).to_numpy(object)
    return result.assign(carried=labels_variable(result["carried"].dims, text))
