"""Read a long-format table of votes as one `Crowd`, without building a table of items by raters."""

from collections.abc import Collection, Mapping

import pandas as pd

import consilience as cs
from consilience.models.crowds.roster import crowd_names
from consilience.models.data.long_form import by_item
from consilience.tables.cells import Cells, Column
from consilience.tables.spelling import as_text, key_of

#: Whole numbers are votes if they have at most this many values, or if this fraction is repeated within an item.
_MOST_CODES, _AGREEMENT = 20, 0.25
#: A source is not a rater if it has at least this many answers, and no other source gives any of their values.
_MIN_ANSWERS = 10


def are_votes(answers: pd.DataFrame, labels: pd.Series | None, declared: Collection[str], cells: Cells) -> bool:
    """Return whether the rows of a long table are raters' votes. If not, each of its sources gets a column."""
    column = Column(answers["answer"])
    keys = pd.Series(column.texts.map(key_of).to_numpy()[column.codes], answers.index)
    given = answers.assign(answer=keys)[~cells.missing_texts(column)[column.codes]]
    if given.empty or given["rater"].isin(list(declared)).any():
        return False
    if cells.is_numeric(column):
        is_whole = given["answer"].drop_duplicates().str.fullmatch(r"[-+]?\d+([.,]0)?|\D*").all()
        agreement = given.duplicated(["item", "answer"], keep=False).mean()
        if not is_whole or (given["answer"].nunique() > _MOST_CODES and agreement < _AGREEMENT):
            return False
    givers = given.groupby("answer")["rater"].transform("nunique")
    apart = (givers == 1).groupby(given["rater"]).all()
    raters = given.groupby("rater")["answer"].agg(["size", "nunique"])
    if len(raters) > 1 and (apart & (raters["size"] >= _MIN_ANSWERS) & (raters["nunique"] > 1)).any():
        return False
    known = set() if labels is None else set(as_text(labels).drop_duplicates().map(key_of)) - {""}
    return not known or bool(given["answer"].isin(known).any())


def renamed(crowds: Mapping[str, pd.DataFrame], sources: Mapping[str, "cs.Source"]) -> dict[str, pd.DataFrame]:
    """Give a single long table the name of the model's single crowd."""
    names = crowd_names(sources)
    return dict(zip(names if len(names) == len(crowds) == 1 else crowds, crowds.values(), strict=True))


def grouped_by_item(
    answers: pd.DataFrame, spelt: pd.Series, items: pd.Index, known: Collection[object] = ()
) -> pd.Series:
    """Group the answers by item. Raters who are `known` to the model get the model's spelling of their name."""
    spellings = {key_of(str(rater)): rater for rater in known}
    names = {name: spellings.get(key_of(name), name) for name in answers["rater"].unique()}
    column = by_item(answers.assign(rater=answers["rater"].astype(object).map(names), answer=spelt), "The long table")
    return pd.Series(column.values, column.index, object).reindex(items)
