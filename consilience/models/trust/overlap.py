"""Find the sources that repeat each other, from the correlation of their errors."""

import numpy as np

from consilience.core.numerics import Floats
from consilience.models.trust.model import Overlap
from consilience.models.trust.sample import Sample

# A correlation counts if it is this many standard errors above 0.
_SIGNIFICANT = 2.5
# Keeping only the closest few makes the exponents cost no more than the messages.
_CLOSEST = 16
# Dependence that was too weak to see is taken to add up to this, spread over all other sources.
_UNSEEN = 0.2


def error_correlations(sample: Sample) -> Floats:
    """Correlate what is left of each source's probabilities once the true class is accounted for."""
    sources, rows, classes = sample.probabilities.shape
    weights = sample.present * sample.weights
    residuals = np.empty_like(sample.probabilities)
    for label in np.unique(sample.labels):
        own = sample.labels == label
        total = weights[:, own].sum(axis=1)
        mean = np.einsum("sr,srk->sk", weights[:, own], sample.probabilities[:, own])
        residuals[:, own] = sample.probabilities[:, own] - (mean / np.where(total > 0, total, 1)[:, None])[:, None]
    residuals *= np.sqrt(weights)[..., None]
    flat, present = residuals.reshape(sources, rows * classes), sample.present.astype(float)
    # Each variance is taken over the rows that the pair shares.
    variances = (residuals**2).sum(axis=2) @ present.T
    scale = np.sqrt(variances * variances.T)
    correlations = np.divide(flat @ flat.T, scale, out=np.zeros_like(scale), where=scale > 1e-12)
    np.fill_diagonal(correlations, 0)
    return np.where(correlations * np.sqrt(present @ present.T) > _SIGNIFICANT, correlations, 0)


def overlap_of(correlations: Floats) -> Overlap:
    cut = np.sort(correlations, axis=1)[:, -_CLOSEST - 1 :][:, :1] if len(correlations) > _CLOSEST else 0
    # What is cut from the matrix joins the spread.
    totals = correlations.sum(axis=1, keepdims=True) + _UNSEEN
    shares = np.where(correlations > cut, correlations, 0) / totals
    sources, others = np.nonzero(shares)
    bounds = np.searchsorted(sources, np.arange(len(shares) + 1))
    return Overlap(bounds, np.ascontiguousarray(others), shares[sources, others], 1 - shares.sum(axis=1))
