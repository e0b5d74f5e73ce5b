"""Read the columns that accompany the sources: the true classes, the groups and the weights."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.wording import listing, show
from consilience.models.sources.problem import MAX_CLASSES
from consilience.tables.cells import Cells, Column
from consilience.tables.columns import MIN_ROWS_TO_JUDGE
from consilience.tables.spelling import (
    MINUS_SIGNS,
    MISSING_WORDS,
    WORDS_FOR_NONE,
    WORDS_FOR_UNKNOWN,
    is_typo,
    key_of,
    meaningful_markers,
)

_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")
# A word may be a typo if a similar one is this many times as common, and it occurs at most this often itself.
_TIMES_COMMONER, _MOST_TYPOS = 5, 3
# In a short table, a target looks continuous if it has more values than this, and most of them occur only once.
_MANY_AMONG_FEW_ROWS = 6
_OUTAGES = "unavailable", "unknown"
_UNLISTED = "which is not among --classes or --hierarchy. Correct it, or list it there or with --missing"


def spelt_classes(names: Sequence[str], cells: Cells) -> dict[str, Any]:
    """Return the classes that the user listed, by their keys. Whole numbers are numbers."""
    classes = {cells.key(name): name for name in names}
    if len(classes) < len(names) or len(names) == 1:
        raise ValueError(f"--classes lists {listing(names)}. Give two or more different classes.")
    return {key: int(key) for key in classes} if all(map(_WHOLE.fullmatch, classes)) else classes


def without_outages(column: Column, cells: Cells, listed: Collection[str]) -> Column:
    """Blank the states that a logger writes while a device is offline, unless the user has made them classes."""
    words = cells.vocabulary(column)
    # "unavailable" is a real state beside "available".
    outages = {w for w in _OUTAGES if w not in {*listed, *cells.kept} and w.removeprefix("un") not in words}
    is_outage = column.texts.map(key_of).isin(outages).to_numpy(bool)
    cells.count_as_missing(column, is_outage)
    return Column(column.cells.mask(is_outage[column.codes])) if is_outage.any() else column


def read_listed_labels(column: Column, cells: Cells, listed: dict[str, Any], complaint: str = _UNLISTED) -> pd.Series:
    """Return each row's class among those `listed` by key, or None. Any other word is a problem."""
    unlisted = cells.vocabulary(column) - listed.keys()
    cells.refuse(column, column.texts.map(cells.key).isin(unlisted).to_numpy(bool), complaint)
    return pd.Series(cells.words(column, dict(listed), listed), column.cells.index, object)


def read_labels(column: Column, cells: Cells) -> pd.Series:
    """Return each row's class, or None. The classes are whatever the column holds."""
    words = cells.vocabulary(column)
    cells.ask_about_case(column)
    numbers = {word: int(word) for word in words if _WHOLE.fullmatch(word)}
    if len(numbers) == len(words) > 1 and not cells.kept & set(column.texts.str.lower()):
        return pd.Series(cells.words(column, dict[str, Any](numbers)), column.cells.index, object)
    meant = meaningful_markers(words)
    meant |= WORDS_FOR_UNKNOWN if meant >= WORDS_FOR_NONE else frozenset()
    labels = pd.Series(cells.words(column, {}, meant), column.cells.index, object)
    for typo in typos(labels, cells):
        cells.journal.problem(f"{typo}. Correct it or, if it is a class, list it with --keep.")
    return labels


def require_classes(column: Column, cells: Cells, *, may_be_codes: bool) -> None:
    """Refuse a target that looks continuous, unless its numbers are whole and `may_be_codes` for classes."""
    words, rows = cells.vocabulary(column), column.counts[~cells.missing_texts(column)].sum()
    many = len(words) > min(MIN_ROWS_TO_JUDGE, max(rows / 2, _MANY_AMONG_FEW_ROWS))
    is_whole = not any(re.search("[.,]", word) for word in words)
    if many and cells.is_numeric(column) and not (is_whole and may_be_codes):
        otherwise = "use --engine bayes or list them with --classes" if is_whole else "list them with --classes"
        if len(words) > MAX_CLASSES:
            otherwise = f"that is {len(words):,} classes; the limit is {MAX_CLASSES:,}"
        raise ValueError(
            f"The target {column.name!r} has {len(words):,} different numbers, so it seems continuous. To estimate a "
            f"number, use --engine number. If they are classes, {otherwise}."
        )


def typos(values: pd.Series, cells: Cells, known: Collection[str] = ()) -> list[str]:
    """Describe the rare words that look like a typo of a common word, or that stand among numbers."""
    counts = Counter(values.dropna())
    rare = [word for word, count in counts.items() if count <= _MOST_TYPOS and cells.key(word) not in known]
    rare = [word for word in rare if cells.key(word) not in cells.kept]
    common = [word for word, count in counts.most_common(100) if count >= _TIMES_COMMONER]
    numbered = len(common) > 1 and all(_WHOLE.fullmatch(str(word)) for word in common)
    found = []
    for word in sorted(rare[:100], key=str):
        near = [
            other
            for other in common
            if counts[other] >= _TIMES_COMMONER * counts[word] and is_typo(cells.key(word), cells.key(other))
        ]
        if near or (numbered and not _WHOLE.fullmatch(str(word))):
            guess = f"which may be {show(near[0])} mistyped" if near else "among numbers"
            found.append(f"{show(word)} is in row {(values == word).idxmax()}, {guess}")
    return found


def ask_about_missing_classes(
    labels: pd.Series, numeric: Collection[Column], named: Collection[str], cells: Cells
) -> None:
    """Ask whether a class such as NA marks unlabelled rows, unless a source's columns are `named` after it."""
    for label in labels.dropna().unique():
        key = cells.key(label).casefold()
        if key in MISSING_WORDS - MINUS_SIGNS - cells.kept and key not in named:
            mend = f"Use --missing {label} for no label, or --keep {label} for a class."
            if with_missing := [column.name for column in numeric if (column.untyped.texts.str.lower() == key).any()]:
                cells.journal.problem(
                    f"{show(label)} marks missing values in {with_missing[0]!r}, but is in the target too. {mend}"
                )
            elif key in WORDS_FOR_UNKNOWN:
                warnings.warn(f"{show(label)} in the target is read as a class. {mend}", stacklevel=2)


def read_target(frame: pd.DataFrame, target: str, cells: Cells) -> pd.Series:
    """Read the labels of a table that has no readings, such as a list of images, and stop at any problem."""
    require_classes(column := Column(frame[target]), cells, may_be_codes=True)
    labels = read_labels(column, cells)
    cells.journal.stop_at_problems(cells.source)
    return labels


def read_group(frame: pd.DataFrame, group: str | None, cells: Cells) -> pd.Series | None:
    if group is None:
        return None
    return pd.Series(cells.words(Column(frame[group]), {}, MISSING_WORDS - {""}), frame.index, object)


def read_weights(column: Column, cells: Cells) -> pd.Series:
    weights = pd.Series(cells.numbers(column), column.cells.index)
    bad = np.zeros(len(column.texts), dtype=bool)
    bad[column.codes[~(weights >= 0)]] = True
    cells.refuse(column, bad & ~cells.non_numbers(column), "but a weight must be a number, 0 or more")
    return weights
