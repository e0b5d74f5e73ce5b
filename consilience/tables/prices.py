"""Read the file of --prices."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from consilience.core.wording import listing
from consilience.tables.cells import Cells, Column, Dialect
from consilience.tables.formats import read_whole
from consilience.tables.journal import Journal
from consilience.tables.spelling import as_text, key_of


def read_prices(path: Path, sources: Collection[str], table: str, decimal: str | None = None) -> dict[Any, float]:
    """Read the columns `source` and `price`. `a + b` is a fee that two sources share.

    If the file covers several tables, its column `task` says which rows are for the one named `table`.
    """
    dialect = Dialect(decimal=decimal)
    frame = read_whole(path, lambda header: header in ("source", "price"), dialect).rename(columns=key_of)
    if not {"source", "price"} <= set(frame.columns):
        raise ValueError(f"{path} needs the columns source and price, but has {listing(frame.columns)}.")
    if "task" in frame and as_text(frame["task"]).map(key_of).nunique() > 1:
        frame = frame[as_text(frame["task"]).map(key_of) == key_of(table)]
    if frame.empty:
        raise ValueError(f"{path} has no price for the table {table!r}. Add some, with that name as any task.")
    cells, amounts = Cells(str(path), dialect, Journal()), Column(frame["price"])
    cells.survey([amounts], frame.attrs.get("decimal"))
    known, prices = {key_of(name): name for name in sources}, dict[Any, float]()
    for row, text, price in zip(frame.index, as_text(frame["source"]), cells.numbers(amounts), strict=True):
        keys = [key_of(text)] if key_of(text) in known else [key_of(part) for part in text.split("+")]
        if not all(key in known for key in keys):
            raise ValueError(f"{path}, row {row}: {text!r} is not among the sources ({listing(sources)}).")
        covered = known[keys[0]] if len(keys) == 1 else tuple(sorted(known[key] for key in keys))
        if covered in prices or not 0 <= price < np.inf:
            raise ValueError(f"{path}, row {row}: give {text!r} one price, which is a number from 0 up.")
        prices[covered] = float(price)
    cells.journal.stop_at_problems(cells.source)
    return prices
