"""Describe the raters of a fusion: those of its crowds, and its columns of votes."""

from collections import Counter
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.models.crowds.answers import find_rules
from consilience.models.crowds.consensus import by_answer, is_voter
from consilience.models.crowds.panel import Panel, prevalence_of
from consilience.models.crowds.rates import DIMENSIONS, rates
from consilience.models.crowds.roster import rater_sources
from consilience.models.crowds.source import Crowd
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel

#: The largest number of entries in the raters' dense confusion matrices.
MAX_TABLE_ENTRIES = 50_000_000


def describe_raters(model: FittedModel, state: TrainingState) -> xr.Dataset:
    """Return the Dataset of `Fusion.raters`."""
    if not (numbers := rater_sources(model, state)):
        raise ValueError("This fusion has no raters: no Crowd, and no source whose values are classes. See summary().")
    voters = [at for at, prior in state.priors.items() if is_voter(prior)]
    classes = model.classes
    count = sum(map(len, numbers.values()))
    if count * len(classes) ** 2 > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"The tables of {count:,} raters and {len(classes):,} classes are past the limit of "
            f"{MAX_TABLE_ENTRIES:,} numbers."
        )
    columns, given = _panel_of_columns(state, voters)
    column_tables = columns.tables()
    parts = []
    for at, (name, source) in enumerate(model.sources.items()):
        if isinstance(source, Crowd):
            panel = source.panel_
            parts.append((name, source.raters_.tolist(), source.answers_, panel.tables(), panel.rules))
        elif at in voters:
            column = [voters.index(at)]
            parts.append((name, [name], given[column], column_tables[column], columns.rules[column]))
    answers, tables, rules = (np.concatenate([part[field] for part in parts]) for field in (2, 3, 4))
    named = [(source, rater) for source, raters, *_ in parts for rater in raters]
    crowds = (source.prevalence_ for source in model.sources.values() if isinstance(source, Crowd))
    prevalence = next(crowds, prevalence_of(state.rows.class_counts)).copy()
    variables = {name: (DIMENSIONS[name], values) for name, values in rates(tables, prevalence).items()}
    coordinates: dict[str, Any] = {"rater": state_array(_distinct(named)), "label": classes, "answer": classes}
    coordinates |= {"rater_source": ("rater", [source for source, _ in named]), "is_rule": ("rater", rules)}
    return xr.Dataset({"answers": ("rater", answers.round().astype(int))} | variables, coordinates)


def _panel_of_columns(state: TrainingState, voters: list[int]) -> tuple[Panel, Floats]:
    """Return the confusion counts of the columns of votes, and how many answers each column gave."""
    rows = state.rows
    classes = len(state.class_shares)
    caution = 1.0
    if imputed := state.imputed:
        # The rates use the unlabelled rows at full weight, though the tables that predict may down-weight them.
        rows = rows.with_counts({at: (1 - imputed.share) * more for at, more in imputed.counts.items()})
        caution = imputed.caution
    counts = np.array([by_answer(rows.counts[at], state.priors[at]).T for at in voters]).reshape(-1, classes)
    cells = np.flatnonzero(counts.any(axis=1))
    counts = counts[cells]
    rater = cells // classes
    totals = np.bincount(rater, counts.sum(axis=1), len(voters))
    rules = find_rules(cells, counts.sum(axis=1), (len(voters), classes), rows.class_counts.sum() - 0.5, singly=True)
    unlabelled = 1 - min(1, rows.stands_for[rows.labels >= 0].sum() / rows.class_counts.sum())
    unverified = unlabelled * totals[rules].sum() / max(totals.sum(), 1)
    panel = Panel.counted(cells, counts, rules, rows.class_counts, unverified, caution)
    # `partial_fit` may have down-weighted earlier rows in the counts, but `rows_seen` still has them all.
    present_counts = [
        rows.counts[at][:, : len(state.priors[at].votes) - state.priors[at].silent].sum() for at in voters
    ]
    return panel, np.maximum(totals, rows.rows_seen[voters] * totals / np.maximum(present_counts, 1))


def _distinct(named: list[tuple[str, Any]]) -> list[Any]:
    """Return the raters' names, each prefixed with its source's if another source has a rater of that name."""
    times = Counter(rater for _, rater in named)
    return [rater if times[rater] == 1 or rater == source else f"{source}.{rater}" for source, rater in named]
