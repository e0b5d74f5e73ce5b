"""Detect columns that accompany the readings but are not evidence: clocks, counters, fold numbers and copies."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import chi2, chisquare

from consilience.tables.cells import Cells, Column
from consilience.tables.columns import FEW_VALUES, FOLD, MIN_ROWS_TO_JUDGE, Columns, role_of
from consilience.tables.spelling import key_of, name_key

CLOCK = "counts rows or time"
_CLOCK_NAME = re.compile(r"(.* )?(t|ts|.*time.*|seconds?|secs?|ms|millis.*|elapsed|epoch|ticks?|frame|step)( .*)?")
# A clock is detected from its first rows. This fraction of its steps must be similar, allowing for pauses and resets.
_CLOCK_ROWS, _MOST_STEPS = 1000, 0.8


def is_clock(cells: pd.Series, *, needs_name: bool = False) -> bool:
    """Detect a complete column that moves in even steps, or that rises and has the name or size of a time stamp."""
    numbers = Column(cells.iloc[:_CLOCK_ROWS]).rough
    if len(np.unique(numbers)) < MIN_ROWS_TO_JUDGE or not np.isfinite(numbers).all():
        return False
    steps = np.diff(numbers)
    # Unix time stamps have ten digits or more, in any unit from seconds to nanoseconds.
    is_time = _CLOCK_NAME.fullmatch(name_key(cells.name)) or numbers.min() > 1e9
    # Sorted probabilities can be evenly spaced too, so a clock must exceed 1.
    is_even = (
        not needs_name
        and numbers.max() > 1
        and (abs(steps - np.median(steps)) < abs(np.median(steps)) / 2).mean() >= _MOST_STEPS
    )
    return bool(is_even or (is_time and (steps >= 0).mean() >= (1 + _MOST_STEPS) / 2))


def in_files(
    files: Mapping[str, Mapping[str, str]], columns: Columns, target: Column | None, cells: Cells
) -> dict[str, str]:
    """Return the reason for each column of the sources' `files` that is not a reading. Keys are joined headers."""
    reasons: dict[str, str] = {}
    for own in (own for own in files.values() if len(own) > 1):
        scores = [h for h in own.values() if columns[h].has_fractions and np.nanmax(abs(columns[h].rough)) <= 1]
        for name, header in ((name, header) for name, header in own.items() if not columns[header].has_fractions):
            namesakes = [columns[other[name]] for other in files.values() if name in other and other is not own]
            if reason := role_of(columns[header], cells.aside()) or _repeats(columns[header], namesakes, target):
                reasons[header] = reason
            elif scores and target and _is_fold(columns[header], target):
                reasons[header] = FOLD
        rest = [header for header in own.values() if header not in reasons]
        votes = [h for h in rest if 1 < len(columns[h].texts) <= 2 * FEW_VALUES and not columns[h].has_fractions]
        varied = [header for header in rest if len(cells.vocabulary(columns[header])) > 1]
        if len(varied) == 1 or not all(cells.is_numeric(columns[header]) for header in varied):
            reasons |= {header: "the same in every row" for header in rest if header not in varied}
        # Without labels, nothing can be learned about a number beside a vote, such as a response time.
        if target is None and len(votes := [header for header in votes if header in varied]) == 1:
            reasons |= {h: "beside a vote" for h in varied if h not in (*votes, *scores) and "confidence" not in h}
    return reasons


def _repeats(column: Column, namesakes: list[Column], target: Column | None) -> str | None:
    """Return the reason to leave out a column that copies the target, or its namesakes in all other files."""

    def is_copy_of(other: Column) -> bool:
        ours, theirs = (own.texts.map(key_of).to_numpy(object)[own.codes] for own in (column, other))
        both = (ours != "") & (theirs != "")
        return bool(both.sum() >= MIN_ROWS_TO_JUDGE and len(set(ours[both])) > 1 and (ours == theirs)[both].all())

    if target and is_copy_of(target):
        return "a copy of the target"
    return "the same in every file" if namesakes and all(map(is_copy_of, namesakes)) else None


def _is_fold(column: Column, target: Column) -> bool:
    """Detect fold numbers, which count from 0 or 1 and divide the rows of each class evenly."""
    counts = pd.crosstab(target.codes, column.rough)
    if not 2 < counts.shape[1] <= FEW_VALUES or counts.columns[-1] > counts.shape[1] or counts.columns[0] < 0:
        return False
    return bool(chi2.sf(chisquare(counts, axis=1).statistic.sum(), counts.size - len(counts)) > 1e-3)
