"""Refit a source on new rows, when its bins, its classifier or its stored embeddings have become out of date."""

from typing import Final

import numpy as np
from sklearn.base import clone

from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.models.constants import FEW_SHARE, STRONG_EVIDENCE, TELLING_ROWS
from consilience.models.data.training import Training
from consilience.models.learning.significance import wins
from consilience.models.sources.base import Source
from consilience.models.trust.reports import Report, States, report_of

#: The ridge penalty of the regression that compares two versions of a source.
COMPARISON_RIDGE: Final = 1.0


def refitted(
    source: Source, report: Report, readings: Readings, training: Training, *, stale: bool
) -> tuple[Source, Report] | None:
    """Return the source refitted on the new rows only, with its held-out reports, or None to keep the old one.

    The new one must separate the classes significantly better or, if the old one is known to be `stale`, about as well.
    """
    usable = readings.present() & training.labelled
    if not (source.ordered or (source.needs_labels and source.reports_held_out)) or usable.sum() < TELLING_ROWS:
        return None
    fresh = clone(source)
    fresh_report = report_of(fresh.fit_report(readings, training))
    gains = (_errors(source, report, training) - _errors(fresh, fresh_report, training))[usable]
    weights = training.weights[usable]
    if stale:
        is_better = bool(np.average(gains, weights=weights) > -FEW_SHARE / 2)
    else:
        is_better = wins(gains, weights, STRONG_EVIDENCE, margin=FEW_SHARE)
    return (fresh, fresh_report) if is_better else None


def _errors(source: Source, report: Report, training: Training) -> Floats:
    """Return each row's leave-one-out Brier score under a ridge regression of the label on the report.

    The regression absorbs any miscalibration, so that only the information in the reports is compared.
    """
    if isinstance(report, States):
        # Piecewise linear basis functions of the bin's rank can fit any smooth curve.
        rank = report.values / max(len(source.states_ or ()) - 1, 1)
        features = np.maximum(1 - np.abs(6 * rank[:, None] - np.arange(7)), 0)
    else:
        joint = np.nan_to_num(report.values, nan=1.0) * training.class_shares
        probabilities = joint / np.maximum(joint.sum(axis=1, keepdims=True), 1e-300)
        features = np.hstack([probabilities, np.log(probabilities + 0.01) / 4])
    design = np.column_stack([features * report.present[:, None], np.ones(len(features))])
    solved = np.linalg.solve(design.T @ design + COMPARISON_RIDGE * np.eye(design.shape[1]), design.T)
    truth = training.labels[:, None] == np.arange(len(training.classes))
    leverage = np.einsum("rf,fr->r", design, solved)
    return (((truth - design @ (solved @ truth)) / (1 - leverage)[:, None]) ** 2).sum(axis=1)
