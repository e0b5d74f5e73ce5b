"""Thresholds for conformal sets, calibrated for the sources that each row has."""

from collections.abc import Mapping

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.messages import Messages

# Beyond this many patterns of missing sources, rows are calibrated together by how many sources they have.
_MAX_PATTERNS = 256
# Rows that lack a wanted source are used only if fewer than this have them all.
_ENOUGH_ROWS = 100


def thresholds(
    models: Mapping[int, FittedModel], state: TrainingState, present: Booleans, coverage: float, *, by_class: bool
) -> Floats:
    """Return, for each row of the (sources, rows) `present`, the least probability of each class in its set.

    That is the level which the true class reaches in the share `coverage` of the kept rows, when the same sources are
    hidden from them and each fold is fused by the one of the `models` that the other folds taught.
    """
    kept = state.held_out()
    folds = state.rows.folds
    prior = next(iter(models.values())).prior
    parts = [
        Messages(model.parameters, kept.take((folds == fold) & (kept.labels >= 0))) for fold, model in models.items()
    ]
    labels, weights, had = (
        np.concatenate([getattr(part.reports, name) for part in parts], axis=-1)
        for name in ("labels", "weights", "present")
    )
    weights = weights * (prior / state.class_shares)[labels]
    cuts = np.cumsum([len(part.reports.labels) for part in parts])[:-1]

    keys = np.ascontiguousarray(np.packbits(present, axis=0).T)
    patterns, group = np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_inverse=True)
    group = group if len(patterns) <= _MAX_PATTERNS else present.sum(axis=0)
    least = np.empty((len(group), len(prior) if by_class else 1))
    rng = np.random.default_rng(0)
    for number in np.unique(group):
        rows = np.flatnonzero(group == number)
        wanted = present[:, rng.choice(rows, len(labels))]
        shown = np.split(wanted & had, cuts, axis=1)
        fused = np.concatenate(list(map(FittedModel.fused, models.values(), parts, shown)))
        complete = (had >= wanted).all(axis=0)
        scores = fused[np.arange(len(labels)), labels]
        for column in range(least.shape[1]):
            among = (labels == column) | (not by_class)
            used = among & complete if (among & complete).sum() >= _ENOUGH_ROWS else among
            least[rows, column] = _lower_bound(scores[used], weights[used], coverage)
    return least


def _lower_bound(scores: Floats, weights: Floats, coverage: float) -> float:
    """The new row counts as one more, which may be the lowest. With too few rows the bound is 0: every class."""
    order = np.argsort(-scores)
    needed = coverage * (weights.sum() + weights @ weights / max(weights.sum(), 1e-300))
    rank = np.searchsorted(np.cumsum(weights[order]), needed * (1 - 1e-12))
    # Scores that tie must stay in, though the compiled graph rounds them differently.
    return float(scores[order[rank]] * (1 - 1e-9)) if rank < len(scores) and weights.any() else 0.0
