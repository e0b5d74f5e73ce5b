"""Take in more labelled rows, and judge whether they show the earlier ones to be stale."""

from dataclasses import replace
from typing import Any

import numpy as np

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.models.constants import CONSTANTS
from consilience.models.data.labels import encode_labels, read_groups, read_labels
from consilience.models.data.training import Training
from consilience.models.inputs import all_readings
from consilience.models.learning.rows import TrainingRows, count_rows
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import report_of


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
    batch.ledger.warn()
    return count_rows(reports, state.priors, training, state.settings.nu)[0]


def still_valid(model: FittedModel, state: TrainingState, new: TrainingRows) -> Floats:
    """Return how much of each class's old weight to keep: all, unless the fusion does clearly worse on new rows."""
    keep, numbers = np.ones(len(model.classes)), replace(model.numbers, prior=state.class_shares)
    old, fresh = state.held_out().labelled(), state.held_out(new, counted=False).labelled()
    if len(fresh.labels) < 2 or len(old.labels) < 2:
        return keep
    before, after = (Messages(numbers, reports).losses(reports.present) for reports in (old, fresh))
    # Comparing within each class keeps a batch of hard classes from passing for a change.
    totals = np.bincount(old.labels, old.weights, len(keep))
    usual = np.bincount(old.labels, old.weights * before, len(keep)) / np.where(totals > 0, totals, 1)
    excess = (after - usual[fresh.labels])[totals[fresh.labels] > 0]
    if len(excess) > 1:
        error = np.sqrt(max(excess.var(), before.var()) / len(excess) + before.var() / len(before))
        if excess.mean() > max(CONSTANTS.change_errors * error, CONSTANTS.change_nats):
            # A class that the new rows do not show has nothing to replace its old ones.
            changed = (new.class_counts > 0) & (state.rows.class_counts > 0)
            keep[changed] = np.minimum(
                CONSTANTS.stale_rows * fresh.weights.mean() / state.rows.class_counts[changed], 1
            )
    return keep
