"""A source that reports a pretrained embedding, and detects rows of unknown classes (open-set recognition)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from sklearn.linear_model import LogisticRegression

from consilience.core.arrays import like
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored, stored_estimator
from consilience.models.data.training import Training
from consilience.models.sources.centres import centres_of, cluster, ridge_solve, squared_distances
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.features import Features

# The kernel width as a fraction of the mean squared distance from rows to centres, and the ridge penalty.
_WIDTH, _RIDGE = 0.5, 0.03
# New rows are compared with the centres this many at a time.
_BLOCK = 3000
# Unknown classes are simulated by leaving classes out, in at most this many rounds.
_ROUNDS = 30
# The threshold rejects at most this fraction of held-out training rows.
_REFUSED = 0.05
# The prior odds that a row belongs to a known class.
_KNOWN_ODDS = 4.0
# A floor on the probability of a known class, so that rounding cannot erase the ranking of the classes.
_LEAST_KNOWN = 1e-4


@stored_estimator(likeness="_likeness")
class Embedding(Features):
    """A vector from a pretrained network. It is classified like `Features`, and may belong to none of the classes.

    A fusion with such a source adds two variables to its result. `known` is the probability that a row belongs to one
    of the training classes; the remaining probability is spread evenly over the classes. `recognised` is false for a
    row that is unlike all training rows.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        As for `Features`.

    Examples
    --------
    Each of three species lies along its own axis. A row along a fourth axis is rejected, with a warning.

    >>> import warnings
    >>> from consilience import BayesFusion
    >>> axes, noise = np.eye(4), np.random.default_rng(0).normal(0, 0.05, (60, 4))
    >>> X, y = {"leaf": np.repeat(axes[:3], 20, axis=0) + noise}, np.repeat(["ash", "elm", "oak"], 20)
    >>> fusion = BayesFusion.naive({"leaf": Embedding()}).fit(X, y)
    >>> with warnings.catch_warnings(action="ignore"):
    ...     result = fusion.infer({"leaf": axes[[2, 3]]})
    >>> result["decision"].values.tolist()[0], result["recognised"].values.tolist()
    ('oak', [True, False])
    """

    recognises = True
    _likeness: "Likeness | None"

    def recognition(self, readings: Readings) -> tuple[Floats, Floats]:
        odds, least = np.zeros((2, len(readings.values)))
        if self._likeness is not None and (rows := readings.present()).any():
            odds[rows] = self._likeness.log_odds(self._read(readings, None).values[rows])
            least[rows] = self._likeness.least
        return odds, least

    def recognition_array(self, values: Any) -> tuple[Any, Any]:
        """Compute `recognition` in the array API."""
        xp = array_namespace(values)
        usable = xp.any(~xp.isnan(values), axis=1) & ~xp.any(xp.isinf(values), axis=1)
        zeros = xp.zeros_like(values[:, 0])
        if self._likeness is None:
            return zeros, zeros
        return xp.where(usable, self._likeness.log_odds(values), 0.0), xp.where(usable, self._likeness.least, zeros)

    def _fit(self, readings: Readings, training: Training) -> Readings:
        ordered = super()._fit(readings, training)
        # The likeness replaces the range check as the test for an out-of-distribution row.
        self.range_ = None
        default = self.estimator_ if type(self.estimator_) is KernelDiscriminant else None
        self._likeness = Likeness.of(self._read(readings, None).values, training, default)
        return ordered


def judged(odds: Any, least: Any, nu: Any) -> tuple[Any, Any]:
    """Return each row's probability of a known class, and a (rows, sources) mask of the sources that reject it.

    `odds` and `least` come from each source's `recognition`. A source's weight is its exponent `nu`, capped at 1.
    """
    xp = array_namespace(odds)
    weight = xp.where(odds != 0, xp.clip(nu, max=1.0), 0.0)
    total = xp.sum(odds * weight, axis=1)
    unlike = (odds * weight < least) & (total < xp.sum(xp.where(weight > 0, least, 0.0), axis=1))[:, None]
    known = xp.clip(1 / (1 + xp.exp(xp.clip(-total, max=50.0)) / _KNOWN_ODDS), min=_LEAST_KNOWN)
    return 1 - xp.max(weight, axis=1) * (1 - known), unlike


@stored(landmarks="centres fields", dual="centres seen")
@dataclass(frozen=True, kw_only=True)
class Likeness:
    """An open-set score: the highest class output of a ridge regression with a narrow Gaussian kernel.

    The score is near 1 among the rows of one class, and falls both between classes and far from all of them. `slope`
    and `intercept` map it to log odds. They are fitted to separate the scores of training rows whose fold was held out
    from the scores of rows whose whole class was held out. `least` is the threshold for rejection. The `landmarks` are
    cluster centres, or training rows in a model of format 2.
    """

    landmarks: Array
    width: float
    dual: Floats
    slope: float
    intercept: float
    least: float

    @classmethod
    def of(cls, vectors: Floats, training: Training, classifier: KernelDiscriminant | None = None) -> Self | None:
        """Fit the score, or return None if there are too few labelled rows.

        The centres of the `classifier` are reused, because comparing two clusterings could reveal a single row.
        """
        usable = training.labelled & ~np.isnan(vectors).all(axis=1)
        vectors = np.where(np.isnan(vectors), pd.DataFrame(vectors[usable]).median().fillna(0), vectors)
        # Duplicate rows are used once.
        rows = np.flatnonzero(usable)[np.sort(np.unique(vectors[usable], axis=0, return_index=True)[1])]
        classes, labels = np.unique(training.labels[rows], return_inverse=True)
        if len(classes) < 2:
            return None
        vectors, folds = vectors[rows], training.fold_numbers(rows)
        by_fold = []
        for fold in np.unique(folds):
            # A held-out row is an example of a known class only if the other folds contain that class.
            held_out = (folds == fold) & np.isin(labels, labels[folds != fold])
            if held_out.any():
                rest = _Regression(vectors[folds != fold], labels[folds != fold])
                by_fold.append(_best(vectors[held_out], rest.centres, rest.width, rest.dual()))
        if not by_fold:
            return None
        centres = classifier and (classifier.restored(classifier.centres_), classifier.centre_labels_)
        whole = _Regression(vectors, labels, centres)
        known = np.concatenate(by_fold)
        unknown = np.concatenate([whole.unseen(turn) for turn in range(min(len(classes), _ROUNDS))])
        scores = np.append(known, unknown)
        truth = np.arange(len(known) + len(unknown)) < len(known)
        scale = scores.std() or 1
        # Each row counts ten times, which weakens the default penalty.
        line = LogisticRegression(class_weight="balanced").fit(scores[:, None] / scale, truth, np.full(len(truth), 10))
        slope, intercept = (line.coef_.item() / scale, line.intercept_.item()) if line.coef_.item() > 0 else (0, 0)
        # The threshold is at most 0, so that a row which favours a known class is never rejected.
        least = min(slope * float(np.quantile(known, _REFUSED)) + intercept, 0)
        fitted: dict[str, Any] = {"landmarks": whole.centres, "width": whole.width, "dual": whole.dual()}
        return cls(slope=slope, intercept=intercept, least=least, **fitted)

    def log_odds(self, vectors: Any) -> Any:
        """Return the log likelihood ratio for a known class. Missing features get the median of the landmarks."""
        xp = array_namespace(vectors)
        if not isinstance(vectors, np.ndarray) or np.isnan(vectors).any():
            vectors = xp.where(xp.isnan(vectors), like(vectors, np.median(self.landmarks, axis=0)), vectors)
        return self.slope * _best(vectors, self.landmarks.astype(float), self.width, self.dual) + self.intercept


class _Regression:
    """A ridge regression of one-hot classes on the kernel between rows and centres."""

    def __init__(self, vectors: Floats, labels: Integers, centres: tuple[Floats, Integers] | None = None) -> None:
        """Cluster the rows, unless `centres` gives the centres and their labels."""
        rows, clusters = cluster(vectors, labels)
        own = centres_of(vectors[rows], clusters), labels[rows][np.unique(clusters, return_index=True)[1]]
        self.centres, self._centre_labels = centres or own
        distances = squared_distances(vectors[rows], self.centres)
        self.width = _WIDTH * float(distances.mean())
        self._kernel = np.exp(distances / -self.width)
        self._products = self._kernel.T @ self._kernel
        self._penalty = _RIDGE * np.exp(squared_distances(self.centres, self.centres) / -self.width)
        self._labels = labels[rows]
        self._sums = self._kernel.T @ np.eye(labels.max() + 1)[self._labels]

    def dual(self) -> Floats:
        return ridge_solve(self._products, self._penalty, self._sums)

    def unseen(self, turn: int) -> Floats:
        """Refit without the classes of one round and their centres, and return the highest output for their rows."""
        kept: Booleans = self._centre_labels % _ROUNDS != turn
        kernel, block = self._kernel[self._labels % _ROUNDS == turn][:, kept], np.ix_(kept, kept)
        sums = self._sums[kept] * (np.arange(self._sums.shape[1]) % _ROUNDS != turn)
        dual = ridge_solve(self._products[block] - kernel.T @ kernel, self._penalty[block], sums)
        return (kernel @ dual).max(axis=1)


def _best(vectors: Any, centres: Floats, width: float, dual: Floats) -> Any:
    """Return each row's highest output."""
    xp = array_namespace(vectors)
    blocks = np.split(vectors, range(_BLOCK, len(vectors), _BLOCK)) if isinstance(vectors, np.ndarray) else [vectors]
    kernels = (xp.exp(squared_distances(block, centres) / -width) for block in blocks)
    return xp.concat([xp.max(kernel @ like(vectors, dual), axis=1) for kernel in kernels])
