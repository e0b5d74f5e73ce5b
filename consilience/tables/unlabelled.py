"""Infer the classes and the sources' kinds from a table that has no labels."""

from collections import Counter
from typing import Any

import pandas as pd

import consilience as cs
from consilience.core.wording import listing
from consilience.tables.cells import Cells

# Whole numbers are votes if another source gives the same number in this fraction of rows.
_AGREEMENT = 0.25


def classes_and_kinds(
    X: dict[str, Any], kinds: dict[str, "cs.Source"], listed: dict[str, Any], cells: Cells
) -> tuple[dict[str, Any], dict[str, "cs.Source"]]:
    """Extend the `listed` classes and the declared `kinds` with what comparing the sources reveals."""
    single = {name: own.dropna() for name, own in X.items() if isinstance(own, pd.Series) and name not in kinds}
    numbers = {name: own for name, own in single.items() if own.dtype == float}
    whole = {name: own for name, own in numbers.items() if not (own % 1).any()}
    shares = [name for name, own in numbers.items() if name not in whole and own.between(0, 1).all()]
    # Beside votes in words, small numbers are a confidence or a count, and name no class.
    is_worded = len(single) - len(numbers) > 1
    votes = [name for name, share in _agreement(whole).items() if share >= _AGREEMENT]
    kinds = kinds | (
        {name: cs.Measurement() for name in whole} if is_worded else {name: cs.Category() for name in votes}
    )
    if not listed and shares and all(name in numbers and numbers[name].between(0, 1).all() for name in X):
        listed = {"0": 0, "1": 1}
    if shares and len(listed) == 2:
        positive = list(listed.values())[-1]
        cells.journal.remark(
            f"With no labels, the numbers of {listing(shares)} are read as probabilities of the class {positive!r}. "
            "--classes names the two classes, that one last."
        )
        kinds |= {name: cs.Scores(positive=positive) for name in shares}
    elif not listed and len(single) == len(X):
        codes = {} if len(numbers) == len(single) and _are_unrelated(whole) else whole
        _require_common_answers(single, [name for name in single if name in codes or name not in numbers], cells)
    return listed, kinds


def _agreement(columns: dict[str, pd.Series]) -> pd.Series:
    """Return the fraction of each column's numbers that another gives in the same row."""
    if len(columns) < 2:
        return pd.Series()
    long = pd.concat(columns, names=["source", "row"]).rename("answer").reset_index()
    return long.duplicated(["row", "answer"], keep=False).groupby(long["source"]).mean()


def _are_unrelated(columns: dict[str, pd.Series]) -> bool:
    """Detect ids of cases or raters: columns with different sets of values that agree no more than by chance."""
    if len({frozenset(own) for own in columns.values()}) < 2 or (rows := max(map(len, columns.values()))) < 50:
        return False
    shuffled = {
        n: own.sample(frac=1, random_state=at).set_axis(own.index) for at, (n, own) in enumerate(columns.items())
    }
    chance = _agreement(shuffled)
    return bool(chance.mean() < 0.9 and (_agreement(columns) - chance).max() < 0.02 + rows**-0.5)


def _require_common_answers(columns: dict[str, pd.Series], votes: list[str], cells: Cells) -> None:
    givers = Counter(answer for name in votes for answer in columns[name].unique())
    if not any(count > 1 for count in givers.values()):
        examples = [
            f"{name!r} has {listing(sorted(own.convert_dtypes().unique().tolist(), key=str), 3)}"
            for name, own in list(columns.items())[:3]
        ]
        cause = "only one source" if len(columns) == 1 else "the sources have no answers in common"
        are_numbers = all(own.dtype == float for own in columns.values())
        hint = "If the sources estimate a number, use --engine number. " if are_numbers else ""
        cells.journal.problem(
            f"there are no labels, and {cause} ({'; '.join(examples)}). {hint}Name a column of true classes with "
            "--target, or spell the answers alike. If each row is one source's answer, use --long ITEM,SOURCE,ANSWER, "
            "or for a log, --long TIME,SOURCE,VALUE --time TIME."
        )
