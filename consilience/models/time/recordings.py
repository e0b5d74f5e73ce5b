"""Read which recording each row belongs to and when it was taken, and choose the rows to hold out together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from numbers import Real
from typing import Any, Final

import numpy as np
import pandas as pd

from consilience.core.arguments import per_row
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import require_known
from consilience.models.constants import FEW_SHARE, MOST_SHARE
from consilience.models.data.training import FOLDS

#: Cross-validation holds out whole recordings only if there are at least this many. See `held_out_together`.
FEWEST_RECORDINGS: Final = 3

_A_STAMP = "Give every row a number, or every row a date, as from pandas.to_datetime."


@dataclass(frozen=True)
class Recordings:
    """The rows of a call, sorted so that each recording is contiguous.

    Attributes
    ----------
    names, starts
        The id of each recording, and the position of its first row.
    order
        The position in the input of each row, or None if the recordings were not interleaved.
    times, dated
        The time of each row, if given, and whether those were dates or durations, which are converted to seconds.
    held
        For some sources, the rows whose reading was carried forward from an earlier row.
    """

    rows: int
    names: Array
    starts: Integers
    order: Integers | None = None
    times: Floats | None = None
    dated: bool = False
    held: Mapping[str, Booleans] = field(default_factory=dict)

    @property
    def stops(self) -> Integers:
        """The position after each recording's last row."""
        return np.append(self.starts, self.rows)[1:]

    @property
    def begins(self) -> Booleans:
        begins = np.zeros(self.rows, dtype=bool)
        begins[self.starts] = True
        return begins

    @property
    def numbers(self) -> Integers:
        """The number of each row's recording."""
        return np.cumsum(self.begins) - 1

    def ordered(self, values: Array) -> Array:
        """Sort values from the order of the input into that of the recordings."""
        return values if self.order is None else values[self.order]

    def restored(self, values: Array) -> Array:
        """Undo `ordered`."""
        return values if self.order is None else values[np.argsort(self.order)]

    def held_by(self, sources: Collection[str]) -> Booleans:
        """Return a (rows, sources) array that marks the carried-forward readings."""
        return np.column_stack([self.held.get(name, np.zeros(self.rows, dtype=bool)) for name in sources])

    def times_of(self, rows: Integers) -> pd.DataFrame | None:
        """Return the `times` argument for some rows of the input, which are given by position."""
        if self.times is None:
            return None
        columns: list[tuple[Any, Array]] = [(0, self.times), *self.held.items()]
        return pd.DataFrame({name: self.restored(own)[rows] for name, own in columns})

    def interval(self) -> float | None:
        """Return the median positive time from one row to the next."""
        if self.times is None:
            return None
        waits = np.diff(self.times)[~self.begins[1:]]
        if not (waits > 0).any():
            raise ValueError("times never advances within a recording. Give finer time stamps, or leave them out.")
        return float(np.median(waits[waits > 0]))

    def steps(self, interval: float | None) -> Floats:
        """Return the time since the row before, in units of `interval`. It is infinite at the start of a recording."""
        steps = np.ones(self.rows)
        if self.times is not None and interval is not None:
            steps[1:] = np.diff(self.times) / interval
        steps[self.starts] = np.inf
        return steps


def read_recordings(sequences: Any, times: Any, batch: Batch) -> Recordings:
    """Read `sequences`, which is one id for each row or one for all. If it is None, all rows are one recording.

    `times` may be a DataFrame: the time stamps, and then a column for some sources that marks carried-forward readings.
    """
    if isinstance(times, pd.DataFrame):
        require_known(times.columns[1:], batch.columns, noun="source", where="times")
        read = read_recordings(sequences, times.iloc[:, 0], batch)
        held = {name: per_row(times[name], "times", batch).values.astype(bool) for name in times.columns[1:]}
        return replace(read, held={name: read.ordered(marks) for name, marks in held.items()})
    if isinstance(sequences, str) and sequences in batch.columns:
        raise ValueError(f"sequences is {sequences!r}, which names a column. Take that column out of X, and give it.")
    if sequences is None or np.isscalar(sequences):
        numbers = np.zeros(batch.rows, dtype=int)
        names = np.array([sequences][: batch.rows], dtype=object)
    else:
        ids = per_row(sequences, "sequences", batch)
        numbers, names = pd.factorize(ids.values)
        ids.reject(numbers < 0, "Give every row the id of its recording.")
        if names.dtype == "datetime64[ns]":
            # `tolist` would turn these into integers.
            names = pd.DatetimeIndex(names).to_numpy(object)
    order = np.argsort(numbers, kind="stable") if (numbers[1:] < numbers[:-1]).any() else None
    sizes = np.bincount(numbers, minlength=len(names))
    recordings = Recordings(batch.rows, np.asarray(names), np.cumsum(sizes) - sizes, order)
    if times is None:
        return recordings
    stamps = per_row(times, "times", batch)
    seconds, dated = _seconds(stamps)
    stamps.reject(~np.isfinite(seconds), _A_STAMP)
    seconds = recordings.ordered(seconds)
    stamps.reject(
        recordings.restored((np.diff(seconds, prepend=-np.inf) < 0) & ~recordings.begins),
        "That is earlier than the row before it. Sort each recording by time, or give each its own id in sequences.",
    )
    return replace(recordings, times=seconds, dated=dated)


def read_time(time: Any) -> tuple[float, bool]:
    """Read one time stamp, as `read_recordings` would."""
    if isinstance(time, timedelta | np.timedelta64):
        seconds = pd.Timedelta(time).total_seconds()
        dated = True
    elif isinstance(time, date | np.datetime64) and not pd.isna(time):
        seconds = pd.Timestamp(time).timestamp()
        dated = True
    else:
        seconds = float(time) if isinstance(time, Real) else np.nan
        dated = False
    if not np.isfinite(seconds):
        raise ValueError(f"time is {time!r}. Give a number, or a date such as datetime.now().")
    return seconds, dated


def _seconds(stamps: Readings) -> tuple[Floats, bool]:
    kind = pd.api.types.infer_dtype(stamps.values, skipna=True)
    if kind.startswith("timedelta"):
        return pd.to_timedelta(stamps.values).total_seconds().to_numpy(), True
    if kind.startswith("date"):
        return (pd.to_datetime(stamps.values, utc=True) - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy(), True
    if stamps.values.dtype.kind not in "fiu":
        stamps.reject(np.array([not isinstance(value, Real) for value in stamps.values], dtype=bool), _A_STAMP)
    return stamps.numbers()[:, 0], False


def held_out_together(recordings: Recordings, labels: Integers) -> Integers | None:
    """Group the rows for cross-validation, because autocorrelated rows would leak across folds.

    The groups are whole recordings where possible. While there are too few of them, or one has nearly all rows of some
    class, the longest are cut into shorter blocks.
    """
    labels = recordings.ordered(labels)
    numbers = recordings.numbers
    known = labels >= 0
    position = np.arange(recordings.rows) - recordings.starts[numbers]
    counted = known if known.any() else np.ones_like(known)
    length = recordings.rows
    groups = numbers
    while length > 1 and not _is_spread(groups[counted], np.maximum(labels[counted], 0)):
        length = length // 2 if length < recordings.rows else max(recordings.rows // (2 * FOLDS), 1)
        groups = np.cumsum(position % length == 0) - 1
    return recordings.restored(groups) if length > 1 else None


def _is_spread(groups: Integers, labels: Integers) -> bool:
    """Tell whether there are enough groups, and no class but a few rare ones is concentrated in a single group."""
    cells, counts = np.unique(groups * (labels.max() + 1) + labels, return_counts=True)
    concentrated = counts > MOST_SHARE * np.bincount(labels)[cells % (labels.max() + 1)]
    is_varied = len(np.unique(groups)) >= FEWEST_RECORDINGS
    return bool(is_varied and counts[concentrated].sum() <= FEW_SHARE * len(labels))
