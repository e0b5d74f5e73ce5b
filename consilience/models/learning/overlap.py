"""Measure the overlap (redundancy) between sources by the correlation of their errors."""

from dataclasses import replace
from typing import Final

import numpy as np

from consilience.core.numerics import Floats
from consilience.models.constants import STRONG_EVIDENCE
from consilience.models.trust.parameters import Trust
from consilience.models.trust.reports import Reports

#: Each source records its overlap with at most this many others, which bounds the cost of computing the exponents.
CLOSEST_SOURCES: Final = 16
#: The assumed sum of a source's correlations that are too weak to be significant.
UNSEEN_OVERLAP: Final = 0.2


def error_correlations(reports: Reports) -> Floats:
    """Return the (sources, sources) correlations of the probabilities within classes, or 0 where not significant."""
    sources, rows, classes = reports.probabilities.shape
    weights = reports.present * reports.weights
    residuals = np.empty_like(reports.probabilities)
    for label in np.unique(reports.labels):
        of_class = reports.labels == label
        total = weights[:, of_class].sum(axis=1)
        mean = np.einsum("sr,srk->sk", weights[:, of_class], reports.probabilities[:, of_class])
        residuals[:, of_class] = (
            reports.probabilities[:, of_class] - (mean / np.where(total > 0, total, 1)[:, None])[:, None]
        )
    residuals *= np.sqrt(weights)[..., None]
    flat = residuals.reshape(sources, rows * classes)
    present = reports.present.astype(float)
    # Each variance is taken over the rows that the pair shares.
    variances = (residuals**2).sum(axis=2) @ present.T
    scale = np.sqrt(variances * variances.T)
    correlations = np.divide(flat @ flat.T, scale, out=np.zeros_like(scale), where=scale > 1e-12)
    np.fill_diagonal(correlations, 0)
    return np.where(correlations * np.sqrt(present @ present.T) > STRONG_EVIDENCE, correlations, 0)


def with_overlap(trust: Trust, correlations: Floats) -> Trust:
    """Record each source's most correlated others. The remaining correlation goes into `overlap_spread`."""
    order = np.argsort(-correlations, axis=1, kind="stable")
    ranked = np.take_along_axis(correlations, order, axis=1)
    most = CLOSEST_SOURCES
    # Sources that tie at the cut-off are all dropped, so that the order of declaration does not matter.
    kept = ranked > (ranked[:, most : most + 1] if len(ranked) > most else 0)
    width = max(kept.sum(axis=1).max(), 1)
    overlap = (ranked * kept)[:, :width] / (correlations.sum(axis=1, keepdims=True) + UNSEEN_OVERLAP)
    return replace(trust, overlap_with=order[:, :width].copy(), overlap=overlap, overlap_spread=1 - overlap.sum(axis=1))
