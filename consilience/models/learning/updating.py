"""Extend a training state with more labelled rows, more states of a source, or a new source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

import numpy as np

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Array, Booleans, Floats
from consilience.core.readings import Readings
from consilience.models.constants import AMPLE_ROWS, USUAL_FAULT_RATE
from consilience.models.data.inputs import all_readings
from consilience.models.data.labels import encode_labels, read_groups, read_labels
from consilience.models.data.training import Training
from consilience.models.learning.fitting import table_priors
from consilience.models.learning.rows import TrainingRows
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.sources.base import Source
from consilience.models.trust.reports import Likelihoods, Report, States, report_of

#: When trust is learned, the total weight of non-randomly selected rows is at most this fraction of the others'.
CHOSEN_WEIGHT: Final = 0.25
#: If a source has changed and at least this many new rows arrive, trust is learned from the new rows only.
SELF_SUFFICIENT_ROWS: Final = 300


def extended(
    earlier: Mapping[str, Source], state: TrainingState, readings: Mapping[str, Readings], classes: Array
) -> tuple[dict[str, Source], TrainingState]:
    """Extend the sources with any values that they have not seen, and add columns for new states to the counts."""
    counts = {}
    reports = list(state.rows.reports)
    sources = {
        name: source.extended(readings[name]) if name in readings else source for name, source in earlier.items()
    }
    for at, (old, new) in enumerate(zip(earlier.values(), sources.values(), strict=True)):
        if old.states_ and new.states_:
            positions = {name: position for position, name in enumerate(new.states_)}
            recoded = np.array([*(positions.get(name, 0) for name in old.states_), MISSING])
            counts[at] = np.zeros((len(classes), len(positions)))
            reports[at] = States(recoded[reports[at].values])
            np.add.at(counts[at].T, recoded[:-1], state.rows.counts[at].T)
    priors = table_priors(sources, classes, learned=state.settings.calibrate)
    priors |= {at: old for at, old in state.priors.items() if np.array_equal(old.votes, priors[at].votes)}
    return sources, replace(state, priors=priors, rows=replace(state.rows, counts=counts, reports=tuple(reports)))


def with_blank_source(state: TrainingState, at: int, source: Source, classes: Array) -> TrainingState:
    """Put a newly fitted source at position `at`, which may be after the last. It is missing in all earlier rows."""
    rows = state.rows
    counts = {other: own for other, own in rows.counts.items() if other != at}
    priors = {other: own for other, own in state.priors.items() if other != at}
    blank: States | Likelihoods = Likelihoods(np.full((len(rows.labels), len(classes)), np.nan))
    if source.states_ is not None:
        blank = States(np.full(len(rows.labels), MISSING))
        known = source.known_table(classes)
        counts[at] = np.zeros((len(classes), len(source.states_))) if known is None else known
        priors[at] = source.table_prior(classes, learned=state.settings.calibrate)

    def put(values: Array, value: float) -> Array:
        return np.concatenate([values[:at], [value], values[at + 1 :]])

    reports = (*rows.reports[:at], blank, *rows.reports[at + 1 :])
    rows = replace(rows, counts=dict(sorted(counts.items())), reports=reports, rows_seen=put(rows.rows_seen, 0))
    faults = put(state.expected_faults, USUAL_FAULT_RATE)
    return replace(state, rows=rows, priors=dict(sorted(priors.items())), expected_faults=faults)


def after_a_change(old: TrainingRows, new: TrainingRows, stale: Booleans) -> TrainingRows:
    """Merge the rows, and forget the `stale` sources' earlier reports in the classes that the new rows contain."""
    shown = new.class_counts > 0
    old = old.forgetting(stale, shown)
    if len(new.labels) >= SELF_SUFFICIENT_ROWS:
        old = old.take((old.labels < 0) | ~shown[old.labels])
    return old + new


def with_chosen_rows(old: TrainingRows, new: TrainingRows, posterior: Floats) -> TrainingRows:
    """Add rows that were selected non-randomly within their classes. Counting them directly would bias the tables.

    Only their residuals are counted: the one-hot label minus the earlier `posterior`. Under a correct model the
    residuals average 0, however the rows were selected by their readings. The correction is divided among the sources
    present, and is shrunk so that no state is corrected by more rows than it had. These rows get a `weights` entry of
    0, and `CHOSEN_WEIGHT` caps their total `stands_for`.
    """
    truth = new.labels[:, None] == np.arange(len(old.class_counts))
    present = np.maximum(np.sum([report.present for report in new.reports], axis=0), 1)
    residuals = (truth - posterior) * (new.weights / present)[:, None]
    counts = {}
    for at, before in old.counts.items():
        report = new.reports[at]
        correction = np.zeros(before.T.shape)
        np.add.at(correction, report.values[report.present], residuals[report.present])
        had = np.maximum(before.sum(axis=0), AMPLE_ROWS)
        counts[at] = np.maximum(correction.T * had / (had + new.counts[at].sum(axis=0)), -before / 2)
    # A class that the earlier rows lacked has no counts to correct, so its rows are counted directly.
    unseen = old.class_counts == 0
    counts = {at: np.where(unseen[:, None], new.counts[at], own) for at, own in counts.items()}
    weights = new.weights * unseen[new.labels]
    rows = old + replace(new, counts=counts, class_counts=new.class_counts * unseen, weights=weights)
    chosen = rows.weights == 0
    scale = CHOSEN_WEIGHT * rows.stands_for[~chosen].sum() / max(rows.stands_for[chosen].sum(), 1e-300)
    return replace(rows, stands_for=rows.stands_for * np.where(chosen, min(scale, 1), 1))


def training_of(
    model: FittedModel, state: TrainingState, batch: Batch, y: Any, groups: Any = None, sample_weight: Any = None
) -> Training:
    """Return the `Training` of new rows, all of which must have a label."""
    labels = read_labels(y, batch)
    labels.reject(~labels.present(), "Every row needs a label here. Leave out those that have none.")
    return Training(
        classes=model.classes,
        labels=encode_labels(labels, model.classes),
        weights=(weights := read_weights(sample_weight, batch)),
        groups=read_groups(groups, batch),
        weighted=bool(np.ptp(weights) > 0),
        steady=state.settings.calibrate,
        seed=state.settings.seed,
        class_shares=state.class_shares,
        hierarchy=model.hierarchy,
    )


def held_out_reports(sources: Mapping[str, Source], batch: Batch) -> list[Report]:
    """Return the fitted sources' reports on a batch. Any training row in it gets its out-of-fold report."""
    readings = all_readings(batch, list(sources))
    return [report_of(source.report_held_out(readings[name])) for name, source in sources.items()]
