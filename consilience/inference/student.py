"""Multivariate Student-t densities with missing values, under each hypothesis that one source has failed.

Marginalising column i out of a precision matrix P, whose scatter matrix is C, is a rank-one update:

    P <- P - P[:, i] P[i, :] / P[i, i]          log det C <- log det C + log P[i, i]

A missing value applies that update to the matrix. A hypothesis applies it only within the few quadratic forms that its
density needs, so all hypotheses together cost about as much as one. The code uses the array API, for NumPy and ONNX.
"""

from collections.abc import Sequence
from math import lgamma, log, pi
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.numerics import Array

#: A reading beyond this many standard deviations is certainly a fault. Its square would swamp the others in rounding.
FARTHEST = 1e4
#: The log weight of a hypothesis that does not apply. It is finite, so that differences make no NaN.
RULED_OUT = -1e30
# This fraction of a failed source's readings are wild outliers, from a Cauchy distribution this many times as wide.
_WILD_SHARE, _WILD_WIDTH = 0.1, 3.0
# The largest number of iterations in the search for a mixture's quantile.
_STEPS = 24
# Rows with missing values are processed in blocks of about this many (row, column, column) cells.
_CELLS = 2**21


class Forms(NamedTuple):
    """Quadratic forms under each hypothesis: first that all sources work, and then that each in turn has failed.

    With r a row's readings, m one of the directions, and P the precision of the columns that the hypothesis keeps:

    Attributes
    ----------
    distance : (rows, 1 + sources) array
        r' P r, the squared Mahalanobis distance.
    cross, norm : (rows, 1 + sources, directions) arrays
        r' P m and m' P m.
    log_determinant, columns : (rows, 1 + sources) arrays
        The log determinant of the kept columns' scatter, minus that of all columns; and the number of kept columns.
    """

    distance: Any
    cross: Any
    norm: Any
    log_determinant: Any
    columns: Any


class Marginals(NamedTuple):
    """The marginal `precision` for each pattern of missing values, with zeros in the missing rows and columns.

    `log_determinant` is as in `Forms`. `pattern` is each row's index among the patterns. It is None if all rows share
    one pattern, or if each row has its own.
    """

    precision: Any
    log_determinant: Any
    pattern: Any

    @classmethod
    def of(cls, precision: Any, present: Any) -> "Marginals":
        """Marginalise out each row's missing values. `present` has the shape (rows, columns)."""
        xp = array_namespace(present)
        if not isinstance(present, np.ndarray):
            absent = xp.astype(~present, precision.dtype)[:, None, :]
            kept, logs = precision + 0 * absent, 0 * absent[:, :, :1]
            for column in map(xp.asarray, np.arange(precision.shape[0])[:, None]):
                row, taken = xp.take(kept, column, axis=1), xp.take(absent, column, axis=2)
                pivot = xp.take(row, column, axis=2)
                kept = kept - xp.take(kept, column, axis=2) * (row * (taken / pivot))
                logs = logs + taken * xp.log(pivot)
            return cls(xp.where(present[:, None, :] & present[:, :, None], kept, 0.0), logs[:, 0, 0], None)
        if present.all():
            return cls(precision[None], np.zeros(1), None)
        packed = np.ascontiguousarray(np.packbits(present, axis=1))
        keys = packed[:, 0] if packed.shape[1] == 1 else packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, pattern = np.unique(keys, return_index=True, return_inverse=True)
        return cls(*_inverted(precision, present[first]), pattern)

    def by_row(self, values: Any) -> Any:
        return values if self.pattern is None else values[self.pattern]

    def times(self, matrices: Any, vectors: Any) -> Any:
        """Multiply each row's vector by the matrix of its pattern."""
        if not isinstance(vectors, np.ndarray):
            return array_namespace(vectors).sum(matrices * vectors[:, None, :], axis=2)
        if self.pattern is None:
            return vectors @ matrices[0].T
        order = np.argsort(self.pattern, kind="stable")
        products = np.empty((len(vectors), matrices.shape[1]))
        for matrix, rows in zip(matrices, np.split(order, np.bincount(self.pattern).cumsum()[:-1]), strict=True):
            products[rows] = vectors[rows] @ matrix.T
        return products


def _inverted(precision: Array, present: Array) -> tuple[Array, Array]:
    """Compute the marginals by inverting the present columns' scatter. This is for NumPy, as ONNX has no inverse."""
    patterns, size = present.shape
    columns = np.argsort(~present, axis=1, kind="stable")[:, : present.sum(axis=1).max()]
    at = np.arange(patterns)[:, None, None], columns[:, :, None], columns[:, None, :]
    given = present[at[0], at[1]] & present[at[0], at[2]]
    blocks = np.where(given, np.linalg.inv(precision)[at[1:]], np.eye(columns.shape[1]))
    kept = np.zeros((patterns, size, size))
    kept[at] = np.linalg.inv(blocks) * given
    return kept, np.linalg.slogdet(blocks)[1] + np.linalg.slogdet(precision)[1]


def blocks_of(present: Array) -> list[slice]:
    """Split the rows into blocks whose marginals fit in memory. Without missing values, one block is enough."""
    step = len(present) if present.all() else _CELLS // present.shape[1] ** 2
    return [slice(start, start + step) for start in range(0, len(present), max(step, 1))]


def dot(vectors: Any, matrix: Any) -> Any:
    """Multiply (rows, n) `vectors` by an (n, m) matrix. ndonnx takes a second to trace each use of `@`."""
    if isinstance(vectors, np.ndarray):
        return vectors @ matrix
    return array_namespace(vectors).sum(vectors[:, :, None] * matrix, axis=1)


def constant(values: Any, array: Array) -> Any:
    """Convert a NumPy array to the array library of `values`, keeping its dtype."""
    return array_namespace(values).asarray(array)


def membership(widths: Sequence[int]) -> Array:
    """Return the (columns, sources) matrix that adds up the columns of each source."""
    return np.repeat(np.eye(len(widths)), widths, axis=0)


def forms(precision: Any, readings: Any, present: Any, directions: Any, widths: Sequence[int]) -> Forms:
    """Compute the `Forms` of centred (rows, columns) `readings`, for (columns, directions) `directions`.

    `widths` gives each source's number of columns. Readings that are not `present` may be NaN.
    """
    xp = array_namespace(readings)
    if isinstance(present, np.ndarray) and len(blocks := blocks_of(present)) > 1:
        parts = [forms(precision, readings[rows], present[rows], directions, widths) for rows in blocks]
        return Forms(*map(np.concatenate, zip(*parts, strict=True)))
    readings = xp.where(present, readings, 0.0)
    marginals = Marginals.of(precision, present)
    steps, pivots = _steps_by_source(marginals.precision, widths)
    precision_r = marginals.times(marginals.precision, readings)
    own = precision_r if max(widths) == 1 else marginals.times(steps, readings)
    precision_m = marginals.precision @ directions
    own_m = precision_m if max(widths) == 1 else steps @ directions
    scaled = own_m / pivots[..., None]
    members = constant(readings, membership(widths))

    def each(whole: Any, by_column: Any) -> Any:
        """Stack the form of all columns, and then that form minus each source's contribution."""
        if max(widths) > 1:
            by_column = dot(by_column, members) if by_column.ndim == 2 else members.mT @ by_column
        return xp.concat([whole[:, None, ...], whole[:, None, ...] - by_column], axis=1)

    distance = each(xp.sum(readings * precision_r, axis=1), own * own / marginals.by_row(pivots))
    norm = each(xp.sum(directions * precision_m, axis=1), own_m * scaled)
    counted = xp.astype(present, readings.dtype)
    each_row = xp.zeros_like(distance)
    return Forms(
        distance=xp.where(distance > 0, distance, 0.0),
        cross=each(dot(precision_r, directions), own[..., None] * marginals.by_row(scaled)),
        norm=marginals.by_row(norm) + each_row[..., None],
        log_determinant=marginals.by_row(each(marginals.log_determinant, -xp.log(pivots))) + each_row,
        columns=each(xp.sum(counted, axis=1), counted),
    )


def _steps_by_source(precision: Any, widths: Sequence[int]) -> tuple[Any, Any]:
    """Return each column's row of the precision, with the earlier columns of its source summed out, and its pivot."""
    xp = array_namespace(precision)
    size = sum(widths)
    columns = np.arange(size)
    first = np.repeat(np.cumsum(widths) - widths, widths)

    def entries(matrices: Any, at: Array) -> Any:
        return xp.take(xp.reshape(matrices, (-1, size * size)), constant(precision, columns * size + at), axis=1)

    for position in range(max(widths) - 1):
        earlier = np.minimum(first + position, columns)
        rows = xp.take(precision, constant(precision, earlier), axis=1)
        pivots = entries(rows, earlier)
        shares = entries(rows, columns) / xp.where(pivots > 0, pivots, 1.0) * constant(rows, 1.0 * (earlier < columns))
        precision = precision - shares[..., None] * rows
    pivots = entries(precision, columns)
    return precision, xp.where(pivots > 0, pivots, 1.0)


def log_density(distance: Any, log_determinant: Any, columns: Any, dof: float, most: int) -> Any:
    """Return the Student-t log density in `columns` dimensions, up to `most`. Infinite `dof` gives a Gaussian."""
    xp = array_namespace(distance)
    if dof == np.inf:
        return -(distance + log_determinant + columns * log(2 * pi)) / 2
    constants = np.array([lgamma((dof + d) / 2) - lgamma(dof / 2) - d * log(dof * pi) / 2 for d in range(most + 1)])
    positions = xp.astype(columns, xp.int64)
    found = xp.take(constant(distance, constants), xp.reshape(positions, (-1,)), axis=0)
    found = xp.reshape(found, positions.shape if isinstance(positions.shape[0], int) else positions.dynamic_shape)
    return found - log_determinant / 2 - (dof + columns) / 2 * xp.log(1 + distance / dof)


def log_unrelated(distance: Any, log_determinant: Any, columns: Any, dof: float, most: int) -> Any:
    """Return the log density of a failed source: a mixture of its marginal distribution and wild outliers."""
    xp = array_namespace(distance)
    usual = log_density(distance, log_determinant, columns, dof, most) + log(1 - _WILD_SHARE)
    wild = log_wild(distance, log_determinant, columns, most)
    peak = xp.where(usual > wild, usual, wild)
    return peak + xp.log(1 + xp.exp(-xp.abs(usual - wild)))


def log_wild(distance: Any, log_determinant: Any, columns: Any, most: int) -> Any:
    """Return the outlier component of `log_unrelated`, including its mixture weight."""
    wider = log_determinant + 2 * log(_WILD_WIDTH) * columns
    return log_density(distance / _WILD_WIDTH**2, wider, columns, 1.0, most) + log(_WILD_SHARE)


def distribution(t: Any, dof: int) -> tuple[Any, Any]:
    """Return the CDF and the density of Student's t, by the closed form for even `dof`.

    >>> [round(float(value[0]), 4) for value in distribution(np.array([2.0]), 4)]
    [0.9419, 0.0663]
    """
    xp = array_namespace(t)
    rest = dof / (dof + t * t)
    root = xp.sqrt(rest)
    series: Any = 1.0
    power = rest * root
    for k in range(dof // 2 - 1, 0, -1):
        series = 1 + series * rest * ((2 * k - 1) / (2 * k))
        power = power * rest
    peak = np.exp(lgamma((dof + 1) / 2) - lgamma(dof / 2)) / np.sqrt(dof * pi)
    return 0.5 + t * root * series * (0.5 / dof**0.5), float(peak) * power


def mixture_quantiles(weights: Any, means: Any, scales: Any, dof: int, levels: Array) -> Any:
    """Return the (rows, levels) quantiles of (rows, components) mixtures of t distributions with even `dof`.

    Newton's method starts from the heaviest component's quantile, and bisects where it would leave the bracket.
    """
    from scipy.special import stdtrit

    xp = array_namespace(means)
    own = means[:, None, :] + scales[:, None, :] * constant(means, stdtrit(dof, levels)[:, None])
    weights, means, scales = weights[:, None, :], means[:, None, :], scales[:, None, :]
    heaviest = weights == xp.max(weights, axis=2, keepdims=True)
    found = xp.max(xp.where(heaviest, own, -np.inf), axis=2)
    own = xp.where(weights > 1e-12, own, found[..., None])
    low, high = xp.min(own, axis=2), xp.max(own, axis=2)
    for _ in range(_STEPS):
        below, density = distribution((found[..., None] - means) / scales, dof)
        excess = xp.sum(weights * below, axis=2) - constant(means, levels)
        if isinstance(excess, np.ndarray) and (np.abs(excess) < 1e-10).all():
            break
        low, high = xp.where(excess < 0, found, low), xp.where(excess < 0, high, found)
        newton = found - excess / (xp.sum(weights / scales * density, axis=2) + 1e-300)
        found = xp.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
    return found
