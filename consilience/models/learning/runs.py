"""Find rows that come in runs, such as the passages of one query, and hold them out together.

Rows of one run share their errors. If they are dealt out over the folds, whatever memorises a run looks good on
held-out rows, and then fails on new runs.
"""

from dataclasses import replace
from typing import Final

import numpy as np
from scipy.special import chdtri

from consilience.core.numerics import Floats, Integers
from consilience.models.constants import AMPLE_ROWS, TELLING_ROWS
from consilience.models.data.training import FOLDS
from consilience.models.learning.rows import KEPT_ROWS, TrainingRows
from consilience.models.sources.tables import frequencies

#: Rows come in runs if sums over neighbours vary this many times as much as sums over random rows would, and if
#: chance alone would make them vary so much less often than the second number.
LEAST_DESIGN_EFFECT: Final = 1.5
RUNS_LEVEL: Final = 1e-4


def with_runs_held_out(rows: TrainingRows, class_shares: Floats) -> TrainingRows:
    """Make each fold a block of consecutive rows, if the sources' success carries over from one row to the next."""
    labelled = np.flatnonzero((rows.labels >= 0) & (rows.weights > 0))
    if len(labelled) < TELLING_ROWS or not _carries_over(rows.take(labelled[: KEPT_ROWS[1]]), class_shares):
        return rows
    folds = rows.folds.copy()
    folds[labelled] = _blocks(rows.labels[labelled])
    return replace(rows, folds=folds)


def _carries_over(rows: TrainingRows, class_shares: Floats) -> bool:
    """Tell whether neighbouring rows' success, within each class, adds up to more than chance explains."""
    success = _success(rows, class_shares)
    means = np.bincount(rows.labels, success) / np.maximum(np.bincount(rows.labels), 1)
    excess = success - means[rows.labels]
    sums = np.bincount(np.arange(len(excess)) // AMPLE_ROWS, excess)
    design_effect = float(sums @ sums) / max(float(excess @ excess), 1e-9)
    return bool(design_effect > max(LEAST_DESIGN_EFFECT, chdtri(len(sums), RUNS_LEVEL) / len(sums)))


def _success(rows: TrainingRows, class_shares: Floats) -> Floats:
    counts = rows.counts
    total = np.zeros(len(rows.labels))
    for source, report in enumerate(rows.reports):
        table = frequencies(counts[source], np.ones_like(counts[source])).T if source in counts else None
        joint = np.where(report.present[:, None], report.likelihoods(table), 1) * class_shares
        total += joint[np.arange(len(total)), rows.labels] / np.maximum(joint.sum(axis=1), 1e-300)
    return total


def _blocks(labels: Integers) -> Integers:
    """Cut the rows into blocks. A class that some block would lack, as in a sorted table, is cut by itself."""
    blocks = np.arange(len(labels)) * FOLDS // len(labels)
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        if len(np.unique(blocks[own])) < FOLDS:
            blocks[own] = np.arange(len(own)) * FOLDS // len(own)
    return blocks
