"""Estimate the sources' robust mean and scatter matrix, which needs no labels."""

from typing import Final, NamedTuple

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.inference.scatter import Expected, huber_weights

#: Each source's loading and noise are shrunk towards the typical source's, with a prior worth this many rows.
ALIKE_ROWS: Final = 5.0
#: The scatter is shrunk towards a one-factor model, with a prior worth this many rows per source.
FACTOR_ROWS: Final = 1.0
#: This fraction of the distinct rows gets full weight, and rows that lie farther out are down-weighted.
INLYING_SHARE: Final = 0.8
#: The least noise variance of a standardised source, so that duplicate sources leave the scatter invertible.
LEAST_NOISE: Final = 1e-6

_FACTOR_STEPS, _SCATTER_STEPS = 20, 5


class Factor(NamedTuple):
    """A one-factor model: a reading is `mean + loading * f + e`, where f has variance 1 and e has variance `noise`."""

    mean: Floats
    loading: Floats
    noise: Floats

    @property
    def scatter(self) -> Floats:
        return np.outer(self.loading, self.loading) + np.diag(self.noise)


def one_factor(readings: Floats, mask: Booleans, weights: Floats) -> Factor:
    """Fit one common factor robustly by EM, to standardised readings that are 0 where `mask` is false (missing)."""
    present = mask.astype(float)
    rows = weights @ present
    clipped = np.clip(readings, -3, 3)
    leading = np.linalg.eigh((clipped.T * weights) @ clipped)[1][:, -1]
    # The factor rises with most of the sources or, in a tie, with the first.
    signs = np.where(leading * (np.sign(leading).sum() or leading[0]) >= 0, 1, -1)
    mean, loading, noise = np.zeros(len(rows)), 0.8 * signs, np.full(len(rows), 0.36)
    columns = present.sum(axis=1)
    for _ in range(_FACTOR_STEPS):
        centred = (readings - mean) * present
        variance = 1 / (1 + present @ (loading**2 / noise))
        factor = variance * (centred @ (loading / noise))
        distance = centred**2 @ (1 / noise) - factor**2 / variance
        robust = weights * huber_weights(distance, columns, INLYING_SHARE)
        # Standardising the factor at each step makes EM converge much faster (parameter expansion).
        factor -= robust @ factor / robust.sum()
        spread = (robust @ factor**2 + weights @ variance) / robust.sum()
        factor, variance = factor / np.sqrt(spread), variance / spread
        total, first, second = np.stack([robust, robust * factor, robust * factor**2 + weights * variance]) @ present
        sums, products = np.stack([robust, robust * factor]) @ readings
        total = total + 1e-9
        products, second = products - sums * first / total, second - first**2 / total
        typical = signs * (signs @ products) / second.sum()
        pull = ALIKE_ROWS * np.minimum(noise, 1)
        loading = (products + pull * typical) / (second + pull)
        mean = (sums - loading * first) / total
        errors = robust @ ((readings - mean - factor[:, None] * loading) * present) ** 2
        errors += loading**2 * ((weights * variance) @ present)
        usual = np.median((errors / total)[rows > 0])
        noise = (errors + ALIKE_ROWS * usual) / (total + ALIKE_ROWS) + LEAST_NOISE
    return Factor(mean, loading, noise)


def full_scatter(readings: Floats, present: Booleans, weights: Floats, factor: Factor) -> tuple[Floats, Floats]:
    """Return a robust mean and scatter by EM, shrunk towards the one-factor model when there are few rows."""
    mean, scatter = factor.mean, factor.scatter
    pairs = (present.T * weights) @ present
    prior_rows = FACTOR_ROWS * len(mean)
    pull = prior_rows / (prior_rows + pairs.mean())
    for _ in range(_SCATTER_STEPS):
        centred, distance, unseen = Expected.of(readings - mean, present, weights, scatter)
        robust = weights * huber_weights(distance, present.sum(axis=1), INLYING_SHARE)
        shift = robust @ centred / robust.sum()
        centred = centred - shift
        found = (centred.T * robust) @ centred / robust.sum() + unseen
        mean, scatter = mean + shift, (1 - pull) * found + pull * factor.scatter + LEAST_NOISE * np.eye(len(mean))
    return mean, scatter
