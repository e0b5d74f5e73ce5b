"""Take in more labelled rows, and judge whether they show what was learned of a source to be stale."""

from dataclasses import replace
from typing import Any

import numpy as np

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS, MOST_SHARE, NOTABLE_SHARE, STRONG_EVIDENCE
from consilience.models.data.inputs import all_readings
from consilience.models.data.labels import encode_labels, read_groups, read_labels
from consilience.models.data.training import Training
from consilience.models.learning.fitting import table_priors
from consilience.models.learning.rows import TrainingRows, count_rows
from consilience.models.learning.significance import wins
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.sources.base import Source
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import Reports, States, report_of


def updated(
    model: FittedModel, state: TrainingState, batch: Batch, y: Any, groups: Any, sample_weight: Any, forget: float | str
) -> tuple[dict[str, Source], TrainingState]:
    """Return the sources and the state from which to learn again. `Fusion.partial_fit` describes the arguments."""
    sources, state = _extended(model, state.without_imputed(), batch)
    new = new_rows(replace(model, sources=sources), state, batch, y, groups, sample_weight)
    stale = _stale_sources(model, state, new)
    if isinstance(forget, str):
        # A class that the new rows do not show has nothing to replace its old ones.
        kept = state.rows.forgetting(stale, new.class_counts > 0)
        forgets = bool(stale.any())
    else:
        kept = state.rows.faded(1.0 - forget)
        forgets = forget > 0
    priors = {at: replace(prior, borrowed=None) if forgets else prior for at, prior in state.priors.items()}
    settings = replace(state.settings, changed=state.settings.changed or (forgets and bool(stale.any())))
    return sources, replace(state, rows=kept + new, priors=priors, settings=settings)


def _extended(model: FittedModel, state: TrainingState, batch: Batch) -> tuple[dict[str, Source], TrainingState]:
    """Let the sources take in readings that they never saw, and make room in the counts for any new states."""
    readings = all_readings(batch, list(model.sources))
    counts = {}
    reports = list(state.rows.reports)
    sources = {name: source.extended(readings[name]) for name, source in model.sources.items()}
    for at, (old, new) in enumerate(zip(model.sources.values(), sources.values(), strict=True)):
        if old.states_ and new.states_:
            positions = {name: position for position, name in enumerate(new.states_)}
            moved = np.array([*(positions.get(name, 0) for name in old.states_), MISSING])
            counts[at] = np.zeros((len(model.classes), len(positions)))
            reports[at] = States(moved[reports[at].values])
            np.add.at(counts[at].T, moved[:-1], state.rows.counts[at].T)
    priors = table_priors(sources, model.classes, learned=state.settings.calibrate)
    priors |= {at: old for at, old in state.priors.items() if np.array_equal(old.votes, priors[at].votes)}
    return sources, replace(state, priors=priors, rows=replace(state.rows, counts=counts, reports=tuple(reports)))


def new_rows(
    model: FittedModel, state: TrainingState, batch: Batch, y: Any, groups: Any = None, sample_weight: Any = None
) -> TrainingRows:
    """Have the fitted sources report on labelled rows."""
    labels = read_labels(y, batch)
    labels.reject(~labels.present(), "Every row needs a label here. Leave out those that have none.")
    training = Training(
        classes=model.classes,
        labels=encode_labels(labels, model.classes),
        weights=read_weights(sample_weight, batch),
        groups=read_groups(groups, batch),
        seed=state.settings.seed,
        class_shares=state.class_shares,
    )
    readings = all_readings(batch, list(model.sources))
    reports = [report_of(source.report_held_out(readings[name])) for name, source in model.sources.items()]
    return count_rows(reports, state.priors, training)


def _stale_sources(model: FittedModel, state: TrainingState, new: TrainingRows) -> Booleans:
    """Mark the sources whose reports fit their class clearly worse than they did.

    Each source is judged by itself, within each class, and by its message, which knows nothing of the prior. So neither
    missing sources nor another mix of classes passes for a change.
    """
    parameters = replace(model.parameters, terms=(), dependent=None)
    stale = np.zeros(len(model.sources), dtype=bool)
    old, fresh = state.held_out().labelled(), state.held_out(new, counted=False).labelled()
    if min(len(old.labels), len(fresh.labels)) < AMPLE_ROWS:
        return stale
    parts = [Messages(parameters, reports) for reports in (old, fresh)]
    losses = [-part.alone[:, np.arange(len(part.reports.labels)), part.reports.labels] for part in parts]
    wrong = [part.log_posterior(part.reports.present).argmax(axis=1) != part.reports.labels for part in parts]
    # Corrections are picked for being mistakes, so they are compared with the earlier mistakes.
    picked = wrong[1].mean() >= MOST_SHARE and wrong[0].sum() >= AMPLE_ROWS
    strata = [2 * reports.labels + mistakes * picked for reports, mistakes in zip((old, fresh), wrong, strict=True)]
    for source in range(len(stale)):
        before, after = _heard(old, losses[0], strata[0], source), _heard(fresh, losses[1], strata[1], source)
        stale[source] = _is_worse(before, after, 2 * len(model.classes))
    return stale


def _heard(reports: Reports, losses: Floats, strata: Integers, source: int) -> tuple[Floats, Integers, Floats]:
    heard = reports.present[source]
    return losses[source, heard], strata[heard], reports.weights[heard]


def _is_worse(before: tuple[Floats, Integers, Floats], after: tuple[Floats, Integers, Floats], count: int) -> bool:
    (losses, strata, weights), (new_losses, new_strata, _) = before, after
    totals, sizes = np.bincount(strata, weights, count), np.bincount(strata, minlength=count)
    usual = np.bincount(strata, weights * losses, count) / np.where(totals > 0, totals, 1)
    compared = sizes[new_strata] > 1
    excess = (new_losses - usual[new_strata])[compared]
    new_sizes = np.bincount(new_strata[compared], minlength=count)
    if len(excess) < AMPLE_ROWS:
        return False
    error = (losses - usual[strata]).std() * np.linalg.norm(new_sizes / len(excess) / np.sqrt(np.maximum(sizes, 1)))
    return wins(excess, np.ones(len(excess)), STRONG_EVIDENCE, margin=NOTABLE_SHARE, baseline_error=error)
