"""Thresholds for conformal sets, calibrated for the sources that each row has."""

from collections.abc import Callable

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.models.trust.experience import Experience
from consilience.models.trust.sample import Replay

# Beyond this many patterns of missing sources, rows are calibrated together by how many sources they have.
_MAX_PATTERNS = 256
# Rows that lack a wanted source are used only if fewer than this have them all.
_ENOUGH_ROWS = 100


def thresholds(
    experience: Experience,
    prior: Floats,
    present: Booleans,
    coverage: float,
    fuse: Callable[[Replay, Booleans], Floats],
) -> Floats:
    """Return, for each row of the (sources, rows) `present`, the least probability of a class in its set.

    That is the level which the true class reaches in the share `coverage` of the remembered rows, when the same sources
    are hidden from them and each fold is fused with the trust learned from the others.
    """
    sample, folds = experience.sample(), experience.memory.folds
    parts = [
        (sample.take((folds == fold) & (sample.labels >= 0)), trust) for fold, trust in experience.cross_fitted.items()
    ]
    replays = [Replay(part, trust) for part, trust in parts]
    labels, weights = (np.concatenate([getattr(part, name) for part, _ in parts]) for name in ("labels", "weights"))
    weights = weights * (prior / sample.mix)[labels]
    had = np.concatenate([part.present for part, _ in parts], axis=1)
    cuts = np.cumsum([len(part.labels) for part, _ in parts])[:-1]

    keys = np.ascontiguousarray(np.packbits(present, axis=0).T)
    patterns, group = np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_inverse=True)
    group = group if len(patterns) <= _MAX_PATTERNS else present.sum(axis=0)
    least, rng = np.empty(len(group)), np.random.default_rng(0)
    for number in np.unique(group):
        rows = np.flatnonzero(group == number)
        wanted = present[:, rng.choice(rows, len(labels))]
        shown = np.split(wanted & had, cuts, axis=1)
        fused = np.concatenate([fuse(r, own) for r, own in zip(replays, shown, strict=True)])
        complete = (had >= wanted).all(axis=0)
        used = complete if complete.sum() >= _ENOUGH_ROWS else slice(None)
        least[rows] = _lower_bound(fused[np.arange(len(labels)), labels][used], weights[used], coverage)
    return least


def _lower_bound(scores: Floats, weights: Floats, coverage: float) -> float:
    """The new row counts as one more, which may be the lowest. With too few rows the bound is 0: every class."""
    order = np.argsort(-scores)
    needed = coverage * (weights.sum() + weights @ weights / max(weights.sum(), 1e-300))
    rank = np.searchsorted(np.cumsum(weights[order]), needed * (1 - 1e-12))
    # Scores that tie must stay in, though the compiled graph rounds them differently.
    return float(scores[order[rank]] * (1 - 1e-9)) if rank < len(scores) and weights.any() else 0.0
