"""Read time stamps as people write them: numbers, dates, times of day, or both."""

import numpy as np
import pandas as pd

from consilience.core.numerics import Floats
from consilience.tables.cells import Cells, Column

_CLOCK = (
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_STAMP = rf"(?i)^(?P<day>.*?)(?:(?:^|,? (?:at )?|(?<=\d)[t_]){_CLOCK})?$"
_NUMERIC_DAY = r"^(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d\d|\d{4})$"
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?"
_DAY = 86400.0
_NO_STAMP = "which is not a time. Write a number, a date such as 2024-03-31 14:05, or a time of day"


class Stamps:
    """Reads one column of time stamps, chunk by chunk. `order` is "day-first" or "month-first", once that is known."""

    def __init__(self, cells: Cells, order: str | None) -> None:
        self._cells, self.order = cells, order
        self.dated: bool | None = None
        #: Whether the stamps are times of day without a date, and so start again at midnight.
        self.wraps = False
        self._first_day: str | None = None

    def seconds(self, column: Column, likely_mark: str | None) -> Floats:
        """Return each row's time. Numbers stay as they are, and dates count from the first day. Problems give NaN."""
        cells = self._cells
        if self.dated is None:
            self.dated = not cells.is_numeric(column)
        if not self.dated:
            cells.survey([column], likely_mark)
            cells.refuse(column, cells.missing_texts(column), "but every row needs its time")
            return cells.numbers(column)
        if column.matches(_ISO).all():
            # Long logs usually have ISO 8601 stamps, which pandas parses much faster than the general pattern.
            days, moments = column.plain.str[:10], pd.to_datetime(column.plain, format="ISO8601", errors="coerce")
            clock = (moments - moments.dt.normalize()).dt.total_seconds().to_numpy()
        else:
            parts = column.plain.astype(object).str.replace(r"\s+", " ", regex=True).str.extract(_STAMP)
            days, clock = parts["day"].fillna(""), _time_of_day(parts)
        codes, distinct = pd.factorize(days)
        if self._first_day is None:
            self._first_day, self.wraps = distinct[0], not distinct[0]
        seconds = clock + self._days(pd.Series([self._first_day, *distinct], dtype=object), column)[1:][codes]
        cells.refuse(column, np.isnan(seconds) | (column.plain == "").to_numpy(bool), _NO_STAMP)
        return np.asarray(seconds[column.codes])

    def _days(self, days: pd.Series, column: Column) -> Floats:
        """Return the seconds from the start of the first of the `days` to that of each."""
        if self.wraps:
            return np.where(days == "", 0.0, np.nan)
        fields = days.str.extract(_NUMERIC_DAY)
        first, second = (pd.to_numeric(fields[at]) for at in (0, 2))
        if self.order is None:
            proofs = {"month-first": (second > 12).any(), "day-first": ((first > 12) | (fields[1] == ".")).any()}
            self.order = next((order for order, proved in proofs.items() if proved), None)
        readings = [
            _dates(days, fields, order) for order in ([self.order] if self.order else ["day-first", "month-first"])
        ]
        if not np.array_equal(readings[0], readings[-1], equal_nan=True):
            self._cells.journal.problem(
                f"column {column.name!r} has dates such as {days[first.notna()].iloc[-1]!r}, in which the day may come "
                "first or second. Use --dates day-first or --dates month-first."
            )
        return readings[0]


def _dates(days: pd.Series, fields: pd.DataFrame, order: str) -> Floats:
    day, month = (fields[0], fields[2]) if order == "day-first" else (fields[2], fields[0])
    year = fields[3].where(fields[3].str.len() != 2, "20" + fields[3].fillna(""))
    # Numeric dates get a strict format: the general parser would swap the parts of 13/01, and fill in absent ones.
    numeric = pd.to_datetime(
        year.astype("string") + "-" + month.astype("string") + "-" + day.astype("string"),
        format="%Y-%m-%d",
        errors="coerce",
    )
    is_whole = fields[0].isna() & days.str.contains(
        r"(?i)\d{8}|\d{4}\D+\d+\D+\d|\d\D+\d\d.*[a-z]|[a-z].*\d\D+\d\d|\d\W*[a-z].*\d\d"
    )
    dates = numeric.fillna(pd.to_datetime(days.where(is_whole), format="mixed", errors="coerce"))
    return np.asarray(
        (dates - dates.iloc[0]).dt.total_seconds() if pd.notna(dates.iloc[0]) else np.full(len(days), np.nan)
    )


def _time_of_day(parts: pd.DataFrame) -> Floats:
    """Return the seconds since midnight, in UTC if a zone is given."""

    def number(name: str) -> Floats:
        return np.asarray(pd.to_numeric(parts[name].fillna("0").str.replace(",", ".")), dtype=float)

    half, hour = parts["half"].fillna("").str.lower().to_numpy(), number("hour")
    hour = np.where(half == "", hour, np.where(hour <= 12, hour % 12 + 12 * (half == "p"), np.nan))
    zone = np.where(parts["sign"] == "-", -1, 1) * (60 * number("zone_hour") + number("zone_minute"))
    return np.asarray(60 * (60 * hour + number("minute") - zone) + number("second"))


def past_midnight(intervals: Floats) -> Floats:
    """Correct the intervals between times of day: a step back of more than half a day has passed midnight."""
    return np.where((intervals < -_DAY / 2) & (intervals > -_DAY), intervals + _DAY, intervals)
