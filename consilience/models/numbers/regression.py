"""Regress the number on the sources, shrinking towards their consensus as far as cross-validation favours it."""

from typing import Final

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from consilience.core.numerics import Floats, Integers
from consilience.models.learning.significance import wins
from consilience.models.numbers.model import inverse_link, link

#: The candidate ridge penalties, per labelled row, on weights that depart from the consensus.
PENALTIES: Final = 1e-5, 1e-3, 1e-2, 0.1, 1.0
#: The candidate curvatures of the link. One must cut the held-out error by this fraction, and this many standard
#: errors.
BENDS: Final = -0.8, -0.6, -0.3, 0.3, 0.6, 0.8
BEND_SAVING: Final = 0.03
BEND_GAIN: Final = 1.0
#: The threshold of Huber's loss, as a multiple of the median absolute error.
HUBER: Final = 2.0

# The first penalty leaves only the consensus with an offset and a gain. The second leaves the weights nearly free.
_CONSENSUS, _FREE = 1e3, 0.01


class Regression:
    """Robust ridge regressions on complete, standardised (rows, sources) `readings`, cross-validated over `folds`.

    A line is a vector of coefficients: the intercept, and then the sources' weights.
    """

    def __init__(self, readings: Floats, weights: Floats, folds: Integers, consensus: Floats) -> None:
        self._design = np.column_stack([np.ones(len(readings)), readings])
        self._weights = weights
        self._folds = folds
        self._members = folds == np.arange(folds.max() + 1)[:, None]
        self._consensus = consensus
        # Only the part of the weights orthogonal to the consensus is penalised, and less so for reliable sources.
        size = np.sqrt((np.abs(consensus) / np.abs(consensus).sum() + 1 / len(consensus)) / 2)
        direction = consensus / size / np.linalg.norm(consensus / size)
        across = (np.eye(len(size)) - np.outer(direction, direction)) / np.outer(size, size) / len(size)
        self._penalty = np.pad(across, (1, 0))

    def bend(self, labels: Floats) -> float:
        """Return the link's curvature with the least held-out error, or 0 unless it is significantly better than 0."""
        bends = np.array([0, *BENDS])
        lines = [self._solved(*sums, _FREE) for sums in self._sums(labels, inverse_link(labels[:, None], bends))]
        fitted = np.empty((len(labels), len(bends)))
        for rows, line in zip(self._members, lines, strict=False):
            fitted[rows] = self._design[rows] @ line
        losses = np.abs(labels[:, None] - link(fitted, bends))
        losses = np.minimum(losses, np.quantile(losses[:, 0], 0.95))
        best = (self._weights @ losses).argmin()
        margin = BEND_SAVING * losses[:, 0].mean()
        is_significant = wins(
            losses[:, 0] - losses[:, best], self._weights, BEND_GAIN, margin=margin, blocks=self._folds
        )
        return float(bends[best]) if is_significant else 0.0

    def lines(self, labels: Floats) -> Floats:
        """Return the line fitted without each fold, followed by the line fitted on all rows.

        Each is an average over candidates: the consensus, and ridge regressions with and without the constraint that no
        weight changes its sign. A candidate's weight falls with its held-out loss above the best, in standard errors.
        """
        sums = self._sums(labels, labels)
        candidates = [[self._solved(*part, penalty) for part in sums] for penalty in (_CONSENSUS, *PENALTIES)]
        candidates += [[self._signed(*part, penalty) for part in sums] for penalty in PENALTIES]
        lines = np.array(candidates)
        losses = np.empty((len(lines), len(labels)))
        for fold, rows in enumerate(self._members):
            losses[:, rows] = np.abs(labels[rows] - lines[:, fold] @ self._design[rows].T)
        excess = losses - losses[(losses @ self._weights).argmin()]
        shares = self._members * self._weights
        by_fold = excess @ shares.T / shares.sum(axis=1)
        error = np.maximum(excess.std(axis=1) / np.sqrt(len(labels)), by_fold.std(axis=1) / np.sqrt(len(shares)))
        behind = excess @ self._weights / self._weights.sum() / (error + 1e-12)
        return np.tensordot(softmax(-(behind**2) / 2), lines, 1)

    def _sums(self, labels: Floats, targets: Floats) -> list[tuple[Floats, Floats]]:
        """Return the normal equations for the `targets` without each fold, followed by those for all rows.

        Rows with a large residual are down-weighted, and more so if they also have high leverage, so that no wrong
        label or undetected fault can move the line much.
        """
        design = self._design
        extreme = np.maximum(np.abs(design[:, 1:] @ self._consensus), np.abs(labels))
        robust_weights = self._weights / np.maximum(1, extreme / 3) ** 2
        for penalty in (_CONSENSUS, _CONSENSUS, _FREE, _FREE, _FREE):
            weighted = design.T * robust_weights
            errors = np.abs(labels - design @ self._solved(weighted @ design, weighted @ labels, penalty))
            errors = errors / (HUBER * np.median(errors) + 1e-12)
            robust_weights = (
                self._weights / np.maximum(1, errors) / np.maximum(1, np.minimum(extreme / 3, errors / 10)) ** 2
            )
        weighted = design.T * robust_weights
        grams = np.array([weighted[:, rows] @ design[rows] for rows in self._members])
        moments = np.array([weighted[:, rows] @ targets[rows] for rows in self._members])
        gram, moment = grams.sum(axis=0), moments.sum(axis=0)
        return [*zip(gram - grams, moment - moments, strict=True), (gram, moment)]

    def _penalised(self, gram: Floats, penalty: float) -> Floats:
        return gram + gram[0, 0] * (penalty * self._penalty + 1e-9 * np.eye(len(gram)))

    def _solved(self, gram: Floats, moments: Floats, penalty: float) -> Floats:
        return np.linalg.solve(self._penalised(gram, penalty), moments).astype(float)

    def _signed(self, gram: Floats, moments: Floats, penalty: float) -> Floats:
        """Solve with each weight of the same sign as in the consensus, or each of the opposite sign."""
        gram = self._penalised(gram, penalty)
        free = np.linalg.solve(gram, moments)[1:]
        centred = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / gram[0, 0]
        signs = np.where(self._consensus * (free @ centred @ self._consensus) < 0, -1, 1)
        root = np.linalg.cholesky(centred).T
        slopes = signs * nnls(root * signs, root @ free, maxiter=30 * len(root))[0]
        return np.append((moments[0] - gram[0, 1:] @ slopes) / gram[0, 0], slopes)
