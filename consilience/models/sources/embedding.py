"""A source that reports a pretrained embedding, and can tell that it shows none of the classes."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances

from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored, stored_estimator
from consilience.models.data.training import Training
from consilience.models.sources.features import Features

# The kernel's width as a share of the mean squared distance between rows, and the ridge.
_WIDTH, _RIDGE = 0.5, 0.03
# At most so many training rows are kept, and new rows are compared with them so many at a time.
_LANDMARKS = _BLOCK = 3000
# At most this share of held-out training rows would be refused.
_REFUSED = 0.05


@stored_estimator(likeness="_likeness")
class Embedding(Features):
    """A vector from a pretrained network. It is classified as `Features` are, and may be of none of the classes.

    A fusion with such a source gives the chance `known` that a row is of some class that it has learned, and spreads
    the rest evenly over the classes. A row that is unlike all training rows is not `recognised`.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        As for `Features`.
    """

    recognises = True
    _likeness: "Likeness | None"

    def fit(self, readings: Readings, training: Training) -> Self:
        super().fit(readings, training)
        self._fit_likeness(readings, training)
        return self

    def fit_report(self, readings: Readings, training: Training) -> Floats:
        reports = super().fit_report(readings, training)
        self._fit_likeness(readings, training)
        return reports

    def recognition(self, readings: Readings) -> tuple[Floats, Floats]:
        odds, least = np.zeros((2, len(readings.values)))
        if self._likeness is not None and (rows := readings.present()).any():
            odds[rows] = self._likeness.log_odds(self._read(readings, None).values[rows])
            least[rows] = self._likeness.least
        return odds, least

    def obstacle(self, use: Literal["export", "time"]) -> str | None:
        problem = "an Embedding, whose refusal of unknown things needs Python. Declare it as Features()."
        return problem if use == "export" else None

    def _fit_likeness(self, readings: Readings, training: Training) -> None:
        self.range_ = None
        self._likeness = Likeness.of(self._read(readings, None).values, training)


@stored(landmarks="landmarks fields", dual="landmarks seen")
@dataclass(frozen=True, kw_only=True)
class Likeness:
    """How like its best class a row is: the highest output of a ridge regression with a narrow Gaussian kernel.

    That is near 1 among the rows of one class, and falls both between classes and far from all. It becomes log odds
    by comparing training rows whose fold was left out with the same rows when their whole class was left out.
    """

    landmarks: Array
    width: float
    dual: Floats
    slope: float
    intercept: float
    least: float

    @classmethod
    def of(cls, vectors: Floats, training: Training) -> Self | None:
        """Return None if the labelled rows are too few to tell anything."""
        usable = training.labelled & ~np.isnan(vectors).all(axis=1)
        vectors = np.where(np.isnan(vectors), pd.DataFrame(vectors[usable]).median().fillna(0), vectors)
        rows = _chosen(np.flatnonzero(usable), vectors, training)
        classes, labels, sizes = np.unique(training.labels[rows], return_inverse=True, return_counts=True)
        if len(classes) < 2:
            return None
        distances = euclidean_distances(vectors[rows], squared=True)
        width = _WIDTH * float(distances.mean())
        targets = np.eye(len(classes))[labels]
        inverse = np.linalg.inv(np.exp(-distances / width) + _RIDGE * np.eye(len(rows)))
        folds = training.fold_numbers(rows)
        # A row says nothing of known classes if its fold holds all of its class.
        accompanied = ((folds[:, None] == folds) & (labels[:, None] == labels)).sum(axis=1) < sizes[labels]
        if not accompanied.any():
            return None
        known = _held_out(inverse, targets, folds)[accompanied]
        unknown = _held_out(inverse, targets, labels)
        scores = np.append(known, unknown)
        truth = np.arange(len(known) + len(unknown)) < len(known)
        scale = scores.std() or 1
        # Each row counts ten times, which weakens the default penalty.
        line = LogisticRegression(class_weight="balanced").fit(scores[:, None] / scale, truth, np.full(len(truth), 10))
        slope, intercept = (line.coef_.item() / scale, line.intercept_.item()) if line.coef_.item() > 0 else (0, 0)
        # Where other classes are plainly different, no known row need be refused.
        least = min(slope * float(np.quantile(known, _REFUSED)) + intercept, 0)
        landmarks = vectors[rows].astype(np.float32)
        return cls(
            landmarks=landmarks, width=width, dual=inverse @ targets, slope=slope, intercept=intercept, least=least
        )

    def log_odds(self, vectors: Floats) -> Floats:
        """A gap is filled with that feature's median."""
        if (gaps := np.isnan(vectors)).any():
            vectors = np.where(gaps, np.median(self.landmarks, axis=0), vectors)
        best = np.empty(len(vectors))
        for start in range(0, len(vectors), _BLOCK):
            distances = euclidean_distances(vectors[start : start + _BLOCK], self.landmarks.astype(float), squared=True)
            best[start : start + _BLOCK] = (np.exp(-distances / self.width) @ self.dual).max(axis=1)
        return self.slope * best + self.intercept


def _chosen(rows: Integers, vectors: Floats, training: Training) -> Integers:
    """Take each picture once, and of too many, every class's first before any class's second."""
    rows = rows[np.sort(np.unique(vectors[rows], axis=0, return_index=True)[1])]
    rows = np.random.default_rng(training.seed).permutation(rows)
    rows = rows[np.argsort(training.labels[rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(training.labels[rows], training.labels[rows])
    return np.sort(rows[np.argsort(ranks, kind="stable")[:_LANDMARKS]])


def _held_out(inverse: Floats, targets: Floats, blocks: Integers) -> Floats:
    """Return each row's highest output from a regression without its block, by the identity for a block inverse."""
    dual = inverse @ targets
    best = np.empty(len(blocks))
    for block in np.unique(blocks):
        rows = blocks == block
        best[rows] = (targets[rows] - np.linalg.solve(inverse[np.ix_(rows, rows)], dual[rows])).max(axis=1)
    return best
