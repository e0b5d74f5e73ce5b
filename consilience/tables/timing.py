"""Read which recording each row of a table belongs to, and when it was taken."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from consilience.core.numerics import Floats
from consilience.tables.cells import Cells, Column
from consilience.tables.columns import Layout
from consilience.tables.formats import is_empty
from consilience.tables.headers import find, require
from consilience.tables.layouts import Request
from consilience.tables.spelling import MISSING_WORDS
from consilience.tables.stamps import Stamps, past_midnight

# Empty rows keep their place in the answers. They form a separate recording, so that they affect no real one.
_NO_RECORDING = "\0"


class Timing(NamedTuple):
    """The `sequences` and `times` of some rows, as a fusion takes them."""

    sequences: pd.Series
    times: pd.Series | pd.DataFrame | None

    def holding(self, layout: Layout, held: Mapping[str, pd.Series]) -> "Timing":
        """Add a column to `times` for each source, marking its readings that are `held` from an earlier row."""
        marks = {name: held[h] for name, own in layout.items() for h in own.values() if h in held}
        return self._replace(times=pd.DataFrame({"": self.times} | marks, self.sequences.index)) if marks else self


class TimingReader:
    """Reads the sequence and time columns chunk by chunk, and checks that time never runs backwards."""

    def __init__(self, sequence: str | None, time: str | None, order: str | None, cells: Cells) -> None:
        self.sequence, self.time, self._cells, self._stamps = sequence, time, cells, Stamps(cells, order)
        self._spellings: dict[str, Any] = {}
        #: Each recording's last time stamp: as written, and with a day added for each midnight that has passed.
        self._written, self._elapsed = dict[str, float](), dict[str, float]()

    @classmethod
    def of(
        cls, frame: pd.DataFrame, request: Request, cells: Cells, usual: Mapping[str, Any] | None = None
    ) -> "TimingReader | None":
        """Use the columns that the user names, or else those of the training table. Return None if there are none."""
        usual, ignored = usual or {}, [find(frame, name) for name in request.ignore]
        headers = []
        for role, name in (("sequence", request.sequence), ("time", request.time)):
            header = require(frame, name, cells.source) if name else find(frame, usual.get(role))
            headers.append(header if name or header not in ignored else None)
        if request.dates and not headers[1]:
            raise ValueError("--dates goes with --time. Name the column of time stamps.")
        return cls(headers[0], headers[1], request.dates or usual.get("dates"), cells) if any(headers) else None

    @property
    def headers(self) -> list[str]:
        return [header for header in (self.sequence, self.time) if header]

    def notes(self) -> dict[str, str | None]:
        return {"sequence": self.sequence, "time": self.time, "dates": self._stamps.order}

    def read(self, frame: pd.DataFrame) -> Timing:
        """Read one chunk. Problems go to the journal, which the caller must check."""
        filled, ids = frame[~is_empty(frame)], pd.Series(_NO_RECORDING, frame.index, object)
        ids[filled.index] = ""
        if self.sequence:
            column = Column(filled[self.sequence])
            self._cells.refuse(column, (column.texts == "").to_numpy(bool), "but every row needs its recording's id")
            ids[filled.index] = self._cells.words(column, self._spellings, MISSING_WORDS - {""})
        if not self.time:
            return Timing(ids, None)
        times = pd.Series(0.0, frame.index)
        if len(filled):
            column = Column(filled[self.time])
            written = self._stamps.seconds(column, frame.attrs.get("decimal", "."))
            times[filled.index] = self._elapsed_times(pd.Series(written, filled.index), ids[filled.index], column)
        return Timing(ids, pd.to_timedelta(times, "s") if self._stamps.dated else times)

    def _elapsed_times(self, written: pd.Series, ids: pd.Series, column: Column) -> Floats:
        before = written.groupby(ids).shift().fillna(ids.map(self._written.get).astype(float))
        intervals, elapsed = (written - before).fillna(0).to_numpy(), written
        if self._stamps.wraps:
            midnights = pd.Series((past_midnight(intervals) - intervals).round(), ids.index).groupby(ids).cumsum()
            earlier = ids.map(lambda name: round(self._elapsed.get(name, 0) - self._written.get(name, 0)))
            intervals, elapsed = past_midnight(intervals), written + midnights + earlier
        if (intervals < 0).any() and written.notna().all():
            at, mend = (
                int((intervals < 0).argmax()),
                "" if self.sequence else ", or name its recordings with --sequence",
            )
            self._cells.journal.problem(
                f"column {column.name!r} has {column.texts[column.codes[at]]!r} in row {ids.index[at]}, which is "
                f"earlier than the row before it. Sort the table by time, oldest first{mend}. If the clocks went back, "
                "write the times with their zone."
            )
        self._written |= written.groupby(ids).last().to_dict()
        self._elapsed |= elapsed.groupby(ids).last().to_dict()
        return np.asarray(elapsed)
