"""Kernel ridge regression on cluster centres, each the mean of several training rows of one class (microaggregation).

A model that stores centres is faster than one that stores training rows, and can be published without those rows.
"""

from typing import Any, Final

import numpy as np
from array_api_compat import array_namespace
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

from consilience.core.arrays import like
from consilience.core.numerics import Floats, Integers

#: A centre is the mean of at least this many distinct rows, unless its whole class has fewer.
LEAST_ROWS: Final = 5

# Approximate limits on the number of centres (every class gets at least one) and on the rows used to fit them.
_MOST_CENTRES, _MOST_ROWS = 400, 6000
_K_MEANS_STEPS = 4
# Keeps the regression solvable when two centres coincide.
_JITTER = 1e-8


def cluster(X: Floats, labels: Integers) -> tuple[Integers, Integers]:
    """Return a subsample of the rows, and the cluster of each. Neither depends on the order of the rows."""
    sizes = np.bincount(labels)
    taken = np.maximum(sizes * _MOST_ROWS // len(X), LEAST_ROWS)
    # Leave out either many rows of a class or none: their mean can be derived from the class mean and the centres.
    taken = np.where(sizes - taken < LEAST_ROWS, sizes, taken)
    # Centres are allotted by the square root of the class size, which favours rare classes.
    counts = np.minimum(taken // LEAST_ROWS, (_MOST_CENTRES * np.sqrt(sizes) / np.sqrt(sizes).sum()).astype(int))
    by_class = np.split(np.lexsort((X @ np.cos(np.arange(X.shape[1])), labels)), np.cumsum(sizes)[:-1])
    rows, clusters, found = [], [], 0
    for label in np.flatnonzero(sizes):
        rows.append(by_class[label][_evenly(taken[label], sizes[label])])
        clusters.append(found + _k_means(X[rows[-1]], counts[label]))
        found = clusters[-1].max() + 1
    return np.concatenate(rows), np.concatenate(clusters)


def centres_of(X: Floats, clusters: Integers) -> Floats:
    shares = 1 / np.bincount(clusters)[clusters]
    return csr_array((shares, (clusters, np.arange(len(X))))) @ X


def squared_distances(X: Any, centres: Floats, offset: float = 0.0) -> Any:
    """Return the (rows, centres) squared distances plus an `offset`, by one matrix product in the array API."""
    xp = array_namespace(X)
    lengths = (X * X) @ like(X, np.ones((centres.shape[1], 1)))
    terms = np.empty((len(centres), centres.shape[1] + 2))
    terms[:, :-2], terms[:, -2], terms[:, -1] = centres, 1, np.einsum("cf,cf->c", centres, centres) + offset
    return xp.abs(xp.concat([-2 * X, lengths, 0 * lengths + 1], axis=1) @ like(X, terms.T))


def ridge_solve(products: Floats, penalty: Floats, right: Floats) -> Floats:
    """Solve (K'K + penalty) x = right, where `products` is K'K and K is the kernel between rows and centres."""
    system = products + penalty + _JITTER * np.eye(len(products))
    return cho_solve(cho_factor(system, overwrite_a=True, check_finite=False), right, check_finite=False)


def _evenly(count: int, among: int) -> Integers:
    """Return `count` evenly spaced positions below `among`."""
    return (2 * np.arange(count) + 1) * among // (2 * count)


def _k_means(X: Floats, count: int) -> Integers:
    """Split the rows into at most `count` clusters of `LEAST_ROWS` or more."""
    if count < 2:
        return np.zeros(len(X), dtype=np.intp)
    centres = X[_evenly(count, len(X))]
    for _ in range(_K_MEANS_STEPS):
        centres = centres_of(X, np.unique(squared_distances(X, centres).argmin(axis=1), return_inverse=True)[1])
    distances = squared_distances(X, centres)
    clusters = distances.argmin(axis=1)
    # To guarantee the minimum size, each cluster takes its nearest unclaimed rows, the smallest cluster first.
    for number in np.argsort(np.bincount(clusters, minlength=len(centres)), kind="stable"):
        nearest = np.argpartition(distances[:, number], LEAST_ROWS - 1)[:LEAST_ROWS]
        clusters[nearest] = number
        distances[nearest] = np.inf
    return clusters
