"""Detect a long-format table, with one answer per row: two columns together identify a row, though each repeats."""

import re
from functools import cache
from itertools import combinations

import pandas as pd

from consilience.tables.cells import Cells, Column
from consilience.tables.columns import FEW_VALUES, role_of
from consilience.tables.headers import is_id_name
from consilience.tables.spelling import as_text, name_key

# The usual names of the item, the source and the answer. They identify a table that is too short for `by_shape`.
_USUAL_NAMES = [
    re.compile(r"(item|task|question)( ?id)?"),
    re.compile(r"(source|rater|worker|annotator|judge|coder|observer|reader|reviewer|labell?er)( ?id)?"),
    re.compile(r"answer|rating|response|vote|label|annotation"),
]
_MOST_ROWS, _MOST_COLUMNS = 30_000, 60
# Two columns are a key if this many duplicate pairs are expected by chance, and at most this fraction of them occur.
_MIN_EXPECTED_REPEATS, _KEY_REPEATS = 8, 0.2
# Answers agree if their chance-corrected agreement (kappa) exceeds this.
_AGREEMENT = 0.15


def by_usual_names(frame: pd.DataFrame) -> list[str]:
    matches = [[header for header in frame if usual.fullmatch(name_key(header))] for usual in _USUAL_NAMES]
    found = [own[0] for own in matches if len(own) == 1]
    plainly = list(map(name_key, found)) == ["item", "source", "answer"]
    return found if len(found) == 3 and (plainly or frame[found[0]].duplicated().any()) else []


def by_shape(frame: pd.DataFrame, labels: pd.Series | None, cells: Cells) -> tuple[list[str], bool]:
    """Return the likely item, source and answer, and whether that is unambiguous. For a wide table, at most its key."""
    if not 3 <= frame.shape[1] <= _MOST_COLUMNS or len(frame) < FEW_VALUES:
        return [], False
    codes = pd.DataFrame({header: pd.factorize(frame[header])[0] for header in frame}, frame.index)
    sizes, sample = codes.nunique(), codes.sample(min(len(codes), _MOST_ROWS), random_state=0)
    columns = {header: Column(frame[header].loc[sample.index]) for header in frame}
    worded = {header for header, column in columns.items() if not cells.is_numeric(column)}
    whole = [header for header, column in columns.items() if not column.has_fractions]

    @cache
    def alike(*headers: str) -> float:
        """Return the fraction of pairs of rows that are equal in these columns."""
        counts = sample.value_counts(list(headers), sort=False).to_numpy(float)
        return float(counts @ (counts - 1) + 1e-9) / (len(sample) * (len(sample) - 1))

    def agreement(within: str, answer: str) -> float:
        return (alike(within, answer) / alike(within) - alike(answer)) / (1 - alike(answer))

    # Find the pair of columns that comes closest to identifying each row.
    keys, pairs = {}, len(sample) * (len(sample) - 1) / 2
    for key in combinations([h for h in frame if (h in whole or h in worded) and 1 < sizes[h] <= len(frame) / 1.5], 2):
        by_chance, names = alike(key[0]) * alike(key[1]), sum(h in worded or is_id_name(h) for h in key)
        is_testable = by_chance * pairs >= _MIN_EXPECTED_REPEATS or names == 2 or any(map(_names_source, key))
        if is_testable and sizes[list(key)].prod() >= len(frame) / 1.2 and alike(*key) <= _KEY_REPEATS * by_chance:
            keys[key] = by_chance - alike(*key) / _KEY_REPEATS, sum(map(is_id_name, key))
    if not keys or sizes[list(key := max(keys, key=keys.__getitem__))].max() < 5:
        return [], False
    # Find the columns that could hold the answer, and which half of the key could be the item.
    rest = [h for h in frame if h not in key and sizes[h] > 1 and not role_of(columns[h], cells.aside())]
    rest = [h for h in rest if all(alike(part, h) < alike(part) for part in key)] or rest
    answers, orders = [h for h in rest if h in worded or (h in whole and sizes[h] <= 2 * FEW_VALUES)], [key, key[::-1]]
    if labels is not None:
        orders = [order for order in orders if labels.groupby(codes[order[0]]).nunique().max() <= 1]
        classes = set(labels.dropna().unique())
        answers = [h for h in answers if classes & set(columns[h].texts)] or (rest if len(rest) == 1 else [])
    # Several columns that agree with each other are the voters of a wide table.
    texts = {header: as_text(columns[header].cells) for header in answers}
    has_voters = any((texts[a] == texts[b]).mean() > 1.3 * alike(a) for a, b in combinations(answers, 2))
    if has_voters and not any(map(_names_source, key)):
        return list(key) if labels is None else [], False
    answers = [header for header in answers if header in worded] or answers
    ways = [(*order, answer) for order in orders for answer in answers or rest * (labels is None)]

    def implausibility(item: str, source: str, answer: str) -> tuple[float, ...]:
        """Rank a choice of roles. Items outnumber raters, and their numbers of answers are more even."""
        own, other = (max(agreement(part, answer), 0) for part in (item, source))
        is_uneven = unevenness[item] > 1.5 * unevenness[source]
        return _names_source(item), is_uneven, -own * (own > max(_AGREEMENT, 2 * other)), -sizes[item], -own

    unevenness = {part: (codes[part].value_counts(normalize=True) ** 2).sum() * sizes[part] for part in key}
    ways.sort(key=lambda way: implausibility(*way))
    found = [agreement(item, answer) for item, _, answer in ways] + [0.0]
    is_unambiguous = found[0] > max(_AGREEMENT, 2 * max(found[1:], default=0)) and max(found[1:]) < _AGREEMENT
    return list(ways[0]) if ways else [], is_unambiguous and (len(answers) == 1 or ways[0][2] in worded)


def _names_source(header: str) -> bool:
    return bool(_USUAL_NAMES[1].fullmatch(name_key(header)))
