"""Assemble the columns of one source into its readings, spelt as the classes are."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.tables.cells import Cells, Column
from consilience.tables.columns import ANSWER_FIELDS
from consilience.tables.spelling import NO_AND_YES, WORDS_FOR_NONE, key_of, meaningful_markers, no_and_yes

Fields = Mapping[str | None, Column]


def vote_column(fields: Fields) -> Column | None:
    """Return the column of a source that may hold words: its only one, or its answer."""
    by_key = {key_of(name): column for name, column in fields.items()}
    if len(fields) == 1 and "confidence" not in by_key:
        return next(iter(fields.values()))
    return by_key["answer"] if by_key.keys() == ANSWER_FIELDS else None


def readings(fields: Fields, words: Any, cells: Cells, spellings: Mapping[str, Any]) -> pd.Series | pd.DataFrame:
    """Put a source together. `words` are those of its `vote_column`, or None if all its cells are numbers."""
    index, vote = next(iter(fields.values())).cells.index, vote_column(fields)
    if vote is not None:
        values = pd.Series(cells.numbers(vote), index) if words is None else pd.Series(words, index, object)
        if len(fields) == 1:
            return values
        confidence = next(column for column in fields.values() if column is not vote)
        return pd.DataFrame({"answer": values, "confidence": cells.numbers(confidence)})
    numbers = np.column_stack([cells.numbers(column) for column in fields.values()])
    positions = [f"#{position}" for position in range(len(fields))]
    if set(fields) == set(positions):
        return pd.DataFrame(numbers[:, [list(fields).index(position) for position in positions]], index)
    return pd.DataFrame(numbers, index, [spellings.get(cells.key(name), name) for name in fields])


def markers_to_keep(words: Collection[str], classes: Collection[str]) -> set[str]:
    """Return the usual markers of a missing value that are real values in a column with these other `words`."""
    meant = {*meaningful_markers(words), *classes}
    # Among votes, "none" is an abstention unless it is a class.
    return meant - (WORDS_FOR_NONE - set(classes)) if classes and set(words) <= set(classes) else meant


def yes_or_no_as(states: Mapping[str, Any]) -> dict[str, Any]:
    """If the `states` are a no and a yes, map every other way of writing those to them."""
    pair = no_and_yes(states)
    if pair is None or len(states) < 2:
        return {}
    return {word: states[pair[at]] for other in NO_AND_YES for at, word in enumerate(other) if word != "-"}


def common_no_and_yes(vocabularies: Collection[set[str]]) -> tuple[str, str] | None:
    """If columns write no and yes in several ways, return the way that most of them do."""
    pairs = Counter(filter(None, map(no_and_yes, vocabularies)))
    return max(pairs, key=lambda pair: (pairs[pair], -NO_AND_YES.index(pair))) if len(pairs) > 1 else None
