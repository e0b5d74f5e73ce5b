"""Read the file of --hierarchy, which gives the coarser classes above each class."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from consilience.models.data.hierarchy import Hierarchy
from consilience.tables.cells import Cells, Column, Dialect
from consilience.tables.formats import read_whole
from consilience.tables.journal import Journal
from consilience.tables.labels import spelt_classes
from consilience.tables.reading import TrainingTable
from consilience.tables.spelling import as_text, name_key


def read_hierarchy(path: Path, dialect: Dialect) -> tuple[pd.DataFrame, list[str]]:
    """Return a table with a column for each level and a row for each class, and all the names in it, as text.

    An empty cell at the start of a row repeats the one above, as in an outline, and one at its end ends the branch.
    """
    own = Dialect(case=dialect.case)
    frame = read_whole(path, lambda _: False, own)
    if frame.shape[1] < 2 or frame.empty:
        raise ValueError(f"{path} needs a header and a column for each level, such as family and species.")
    cells, spellings = Cells(str(path), own, Journal()), dict[str, Any]()
    table = pd.DataFrame(
        {header: cells.words(Column(as_text(frame[header])), spellings) for header in frame}, dtype=object
    ).dropna(how="all", axis=1)
    is_outline = table.isna().cummin(axis=1) & table.iloc[:, -1].notna().to_numpy()[:, None]
    table = table.mask(is_outline, table.ffill())
    names = [str(name) for name in pd.unique(table.to_numpy().ravel()) if not pd.isna(name)]
    typed = dict(zip(names, spelt_classes(names, cells).values(), strict=True))
    return table.map(typed.get), names


def with_hierarchy(table: TrainingTable, hierarchy: pd.DataFrame) -> tuple[TrainingTable, list[str]]:
    """Make the hierarchy the table's classes. A column that is named after a level holds labels, and is not a source.

    Return the names of such columns too. They label any row that has no finer label.
    """
    coarser = parsed.levels if (parsed := Hierarchy.of(hierarchy)) else ()
    finest_first = [*hierarchy.columns.drop(list(coarser)), *reversed(coarser)]
    undeclared = [name for name in table.X if name not in table.kinds]
    columns = [name for level in finest_first for name in undeclared if name_key(name) == name_key(level)]
    y = table.y
    for name in columns:
        y = table.X[name].astype(object) if y is None else y.where(y.notna(), table.X[name])
    notes = table.notes | {"other_columns": [*table.notes["other_columns"], *columns]}
    X = {name: values for name, values in table.X.items() if name not in columns}
    return replace(table, X=X, y=y, classes=hierarchy, notes=notes), columns
