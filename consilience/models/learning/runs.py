"""Detect autocorrelated rows, such as the passages of one query, and hold consecutive rows out together.

Such rows have correlated errors. If they were spread over the folds, a model that memorised them would look good on
held-out rows, and then fail on new data.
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

#: Rows are autocorrelated if sums over consecutive rows have this many times the variance of sums over random rows.
LEAST_DESIGN_EFFECT: Final = 1.5
#: That excess must also be significant at this level.
RUNS_LEVEL: Final = 1e-4


def with_runs_held_out(rows: TrainingRows, class_shares: Floats) -> TrainingRows:
    """Make each fold a block of consecutive rows, if the sources' accuracy is autocorrelated."""
    labelled = np.flatnonzero((rows.labels >= 0) & (rows.weights > 0))
    if len(labelled) < TELLING_ROWS or not _is_autocorrelated(rows.take(labelled[: KEPT_ROWS[1]]), class_shares):
        return rows
    folds = rows.folds.copy()
    folds[labelled] = _blocks(rows.labels[labelled])
    return replace(rows, folds=folds)


def _is_autocorrelated(rows: TrainingRows, class_shares: Floats) -> bool:
    """Test whether sums of `_success` over consecutive rows vary more than chance explains, given the classes."""
    success = _success(rows, class_shares)
    means = np.bincount(rows.labels, success) / np.maximum(np.bincount(rows.labels), 1)
    excess = success - means[rows.labels]
    sums = np.bincount(np.arange(len(excess)) // AMPLE_ROWS, excess)
    design_effect = float(sums @ sums) / max(float(excess @ excess), 1e-9)
    return bool(design_effect > max(LEAST_DESIGN_EFFECT, chdtri(len(sums), RUNS_LEVEL) / len(sums)))


def _success(rows: TrainingRows, class_shares: Floats) -> Floats:
    """Return the probability of each row's true class, summed over the sources."""
    counts = rows.counts
    total = np.zeros(len(rows.labels))
    for source, report in enumerate(rows.reports):
        table = frequencies(counts[source], np.ones_like(counts[source])).T if source in counts else None
        joint = np.where(report.present[:, None], report.likelihoods(table), 1) * class_shares
        total += joint[np.arange(len(total)), rows.labels] / np.maximum(joint.sum(axis=1), 1e-300)
    return total


def _blocks(labels: Integers) -> Integers:
    """Cut the rows into consecutive blocks. A class that some block would lack is cut into blocks separately."""
    blocks = np.arange(len(labels)) * FOLDS // len(labels)
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        if len(np.unique(blocks[own])) < FOLDS:
            blocks[own] = np.arange(len(own)) * FOLDS // len(own)
    return blocks
