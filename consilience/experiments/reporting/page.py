"""The structure of a report, and how it is written: one self-contained HTML page, and a CSV file for each table."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from consilience.core.aliases import FilePath
from consilience.core.files import replacing
from consilience.core.sheets import write_csv
from consilience.experiments.reporting.glossary import terms_in
from consilience.models.storage.file import save

RESULTS, PAGE = "results.nc", "report.html"
_TABLE_FILE = "report-{}.csv"
_OF_MODELS = "models", "failing", "sources", "classes", "confusion", "rows", "confidence", "top"
_OF_RARE_CLASSES = "thresholds", "curves", "missed"
_OF_TIME_AND_PRICES = "time", "failures", "spending"
_OF_RATERS = "raters", "rates", "sensitivity", "prevalence", "pairs", "items"
#: The names of all tables that any report may write.
TABLES = *_OF_MODELS, *_OF_RARE_CLASSES, *_OF_TIME_AND_PRICES, *_OF_RATERS
#: Every file that a report may replace or remove.
OUTPUTS = RESULTS, PAGE, *map(_TABLE_FILE.format, TABLES)
PERCENT, COUNT, POINTS = "{:.1%}", "{:,}", "{:+z.1f}"
# Widths in characters: a cell's padding, the longest unbroken word, and the longest row of horizontal matrix headers.
_PADDING, _LONGEST_WORD = 1.5, 16
_LONGEST_HEAD = 100
_PHONE_INCHES = 5.2


class Cell(NamedTuple):
    """One cell of a table. `bar` is the length of its bar and `shade` its colour's intensity, both from 0 to 1."""

    text: str
    is_number: bool
    bar: float | None
    shade: float | None


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table of a report. The page shows its first `most_rows` rows, and `report-<name>.csv` has them all.

    Columns that have `formats` are numeric. The column `bar` is also drawn as bars, the `marked` rows are bold, and
    `shades` colours the cells of a matrix. If the table is cut short, rows whose first cell is `named` come first.
    """

    name: str
    frame: pd.DataFrame
    formats: Mapping[Any, str] = field(default_factory=dict)
    most_rows: int = 30
    bar: str | None = None
    marked: Collection[int] = ()
    named: Collection[Any] = ()
    shades: Any = None

    @property
    def file(self) -> str:
        return _TABLE_FILE.format(self.name)

    @cached_property
    def rows(self) -> dict[int, list[Cell]]:
        """The rows to show, by their position in the `frame`."""
        positions = np.arange(len(self.frame))
        if len(positions) > self.most_rows and self.named:
            positions = np.argsort(~self.frame.iloc[:, 0].isin(self.named).to_numpy(), kind="stable")
        shown = self.frame.iloc[positions[: self.most_rows]].astype(object)
        return {
            row: [
                Cell(
                    "" if pd.isna(value) else self.formats.get(header, "{}").format(value),
                    header in self.formats,
                    float(np.clip(value, 0, 1)) if header == self.bar and pd.notna(value) else None,
                    None if self.shades is None or not at else float(self.shades[row, at - 1]),
                )
                for at, (header, value) in enumerate(zip(shown.columns, values, strict=True))
            ]
            for row, values in zip(positions.tolist(), shown.to_numpy(), strict=False)
        }

    @property
    def has_turned_headers(self) -> bool:
        """Whether this is a matrix whose headers are too long to fit, and so are written vertically."""
        return self.shades is not None and len(" ".join(map(str, self.frame.columns))) > _LONGEST_HEAD

    @cached_property
    def width(self) -> int:
        """The width that the columns need, in characters. On a narrower screen each row is shown as a card."""
        headers = ["" if at and self.has_turned_headers else str(own) for at, own in enumerate(self.frame.columns)]
        texts = [headers, *([cell.text for cell in row] for row in self.rows.values())]
        longest = [_longest_word(" ".join(column)) for column in zip(*texts, strict=True)]
        return round(sum(min(length, _LONGEST_WORD) + _PADDING for length in longest))


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


class Chart(NamedTuple):
    """A figure with its alternative text. A `wide` chart is also rendered at a narrower width, for phones."""

    figure: Figure
    description: str
    wide: bool = False

    def address(self, *, narrow: bool = False) -> str:
        """Render the figure as a PNG data URL."""
        buffer, size = io.BytesIO(), self.figure.get_size_inches()
        self.figure.set_figwidth(_PHONE_INCHES if narrow else size[0])
        self.figure.savefig(buffer, format="png", dpi=200, metadata={"Software": None})
        self.figure.set_figwidth(size[0])
        return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()


def _rounded(frame: pd.DataFrame) -> pd.DataFrame:
    """Round to six decimals, or to six significant digits of the largest value in a column of small numbers."""
    largest = frame.select_dtypes("float").abs().max()
    return frame.round({name: 6 - min(int(np.log10(size)), 0) for name, size in largest.items() if 0 < size < np.inf})


def write(folder: FilePath, title: str, result: xr.Dataset, sections: Sequence[Section]) -> None:
    """Write a report. Its page opens with the attributes `findings` and `commands` of the `result`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save(result, folder / RESULTS)
    findings, commands = result.attrs["findings"], result.attrs["commands"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("consilience.experiments.reporting", "."), autoescape=True
    )
    environment.tests["long"] = lambda text: _longest_word(str(text)) > _LONGEST_WORD
    tables = [table for section in sections for table in section.tables]
    page = environment.get_template(PAGE).render(
        title=title,
        findings=findings,
        terms=terms_in(findings),
        commands=commands,
        sections=sections,
        widths=sorted({table.width for table in tables}),
    )
    for table in tables:
        with replacing(folder / table.file) as partial, partial.open("wb") as file:
            write_csv([_rounded(table.frame).rename(columns=str)], file)
    with replacing(folder / PAGE) as partial:
        partial.write_text(page, encoding="utf-8")
    # A table left by an earlier report would be mistaken for part of this one.
    for name in set(TABLES) - {table.name for table in tables}:
        (folder / _TABLE_FILE.format(name)).unlink(missing_ok=True)
