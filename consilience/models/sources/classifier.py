"""The default classifier of `Features`: the product of a linear and a kernel model, both solved in closed form."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from consilience.core.arguments import read_weights
from consilience.core.arrays import like, log_softmax
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Ledger
from consilience.core.records import stored_estimator
from consilience.models.sources.centres import LEAST_ROWS, centres_of, cluster, ridge_solve, squared_distances

# Rows are scored this many at a time, which keeps the kernel matrix in the processor's cache.
_BLOCK = 256
# The number of cross-validation folds over groups.
_GROUP_FOLDS = 5
# The kernel width as a fraction of the mean distance from rows to centres, and the ridge penalty.
_WIDTH, _RIDGE = 0.4, 0.1
# Distances are partly whitened along this many principal axes of the within-class covariance. This fraction of the mean
# variance is added to the variance of each axis.
_AXES, _LEAST_VARIANCE = 32, 0.05
# Added per feature to a squared distance, because the square root magnifies rounding errors near 0.
_SMOOTHING = 1e-4
# Standardised features are clipped to this magnitude, whose square still fits in single precision.
_FURTHEST = 1e15
# Keeps the covariance invertible when a class has one row, or features repeat each other.
_LEAST_SHRINKAGE = 1e-3
# A feature is square-rooted if that lowers its skewness by this much, and nearly all its values have one sign.
_LESS_SKEW, _ONE_SIGN = 0.3, 0.9
# A row is an outlier if its distance to the nearest centre exceeds this quantile of the training rows' distances.
_OUTLIER_QUANTILE = 0.99


@stored_estimator(
    n_features_in="n_features_in_: features",
    classes="classes_: seen",
    vectors="centres_: centres features",
    sizes="sizes_: centres",
    labels="centre_labels_: centres <seen",
    axes="axes_: axes features",
    stretch="stretch_: axes",
    log_prior="log_prior_: seen",
    mean="mean_: features",
    scale="scale_: features",
    coef="coef_: features seen",
    intercept="intercept_: seen",
    width="width_",
    dual="dual_: centres seen",
    weights="weights_: 3",
    rooted="rooted_: features",
    reach="reach_",
    # Formats 1 and 2 stored these settings. They are unused, but are written back if such a model is saved again.
    landmarks="_landmarks",
    random_state="_random_state",
)
class KernelDiscriminant(ClassifierMixin, BaseEstimator):
    """Shrinkage linear discriminant analysis, plus ridge regression with an exponential kernel on cluster centres.

    The linear model needs few rows per class, and the kernel model follows curved boundaries. Their scores are added,
    with the weights that minimise the log loss on held-out rows or `groups`, so the probabilities are calibrated.
    Skewed features are square-rooted first. The probabilities of an outlier shrink towards the class prior.

    Attributes
    ----------
    centres_ : ndarray of shape (centres, features)
        At most about 400. Each is the transformed mean of five or more rows of one class, or of a whole smaller class.
    sizes_ : ndarray of shape (centres,) or None
        The number of rows in each cluster. It is None in a model of format 1 or 2, whose centres are training rows.
    """

    coef_: Floats
    intercept_: Floats
    sizes_: Integers | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, blend: Any = None) -> Self:
        """Fit both models. Passing the `blend_` of another fit as `blend` reuses that fit's calibration."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        weights = read_weights(sample_weight, Batch({}, len(X), Ledger("Argument", None)))
        self.classes_ = np.unique(y[weights > 0])
        # Duplicates would leak into leave-one-out scores, so they are merged into one row with their total weight.
        keys = np.column_stack([X @ np.cos(np.arange(X.shape[1])), np.searchsorted(self.classes_, y), weights > 0])
        _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        weights = np.bincount(first[copy_of], weights, len(X)).astype(float)
        kept = weights > 0
        X = X[kept]
        labels = keys[kept, 1].astype(np.intp)
        weights = weights[kept] / weights[kept].mean()
        counts = np.bincount(labels, weights)
        self.log_prior_ = np.log(counts / counts.sum())
        self.rooted_ = _skewed_features(X)
        X = _rooted(X, self.rooted_)
        self.mean_ = X.mean(axis=0)
        spread = X.std(axis=0)
        self.scale_ = np.where(spread > 1e-12 * np.abs(self.mean_), spread, 1)
        X = (X - self.mean_) / self.scale_
        if blend is None:
            *shares, by_prior = self._held_out_blend(
                X, labels, weights, None if groups is None else np.asarray(groups)[kept]
            )
            # The class offsets are part of the blend, so that a fold reuses them. Offsets from a fold's own prior would
            # favour the classes that it lacks, which are those of its held-out rows.
            blend = *shares, dict(zip(self.classes_.tolist(), (by_prior - 1) * self.log_prior_, strict=True))
        else:
            self._fit_linear(X, labels, weights)
            self._fit_kernel(X, labels)
        self.blend_ = by_linear, by_kernel, offsets = blend
        # The offsets go into the intercept, so that they shrink with the scores and leave an outlier with the prior.
        self.coef_, self.intercept_ = (
            by_linear * self.coef_,
            by_linear * self.intercept_ + [offsets[label] for label in self.classes_.tolist()],
        )
        self.weights_ = np.array([1, by_kernel, 1])
        return self

    def predict_proba(self, X: Any) -> Floats:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return self.probabilities(X)

    def probabilities(self, X: Any) -> Any:
        """Compute `predict_proba` in the array API, without validating the rows."""
        xp = array_namespace(X)
        mean, scale, coef, intercept = like(X, (self.mean_, self.scale_, self.coef_, self.intercept_))
        by_linear, by_kernel, by_prior = self.weights_.tolist()
        X = (_rooted(X, self.rooted_) - mean) / scale
        X = xp.where(xp.abs(X) < _FURTHEST, X, xp.sign(X) * _FURTHEST)
        kernel, nearest = self._kernel_scores(X)
        # With the rows as the last axis, NumPy's inner loops are long however few the classes are.
        scores = by_linear * (coef.mT @ X.mT + intercept[:, None]) + by_kernel * kernel.mT
        # A linear model grows more confident far from the training rows, so the scores are shrunk there.
        beyond = nearest.mT / self.reach_
        scores = scores / xp.where(beyond > 1, beyond * beyond, 1.0)
        return xp.exp(log_softmax(scores.mT + by_prior * like(X, self.log_prior_)))

    def restored(self, centres: Floats) -> Floats:
        """Map points from the transformed space of the centres back to the original features."""
        X = self._stretched(centres, -1) * self.scale_ + self.mean_
        return np.where(self.rooted_, X * np.abs(X), X)

    def synthetic_rows(self, rows: int, rng: np.random.Generator) -> Floats:
        """Return random rows near the centres, on which an export can be tested."""
        return self.restored(rng.choice(self.centres_, rows) + rng.normal(scale=0.3, size=(rows, len(self.mean_))))

    @property
    def small_classes(self) -> Array:
        """The classes whose only centre is the mean of fewer than `LEAST_ROWS` rows."""
        assert self.sizes_ is not None
        return self.classes_[self.centre_labels_[self.sizes_ < LEAST_ROWS]]

    def without_small_classes(self) -> Self | None:
        """Return a copy without the `small_classes`, or None if fewer than two classes remain."""
        classes = ~np.isin(self.classes_, self.small_classes)
        centres, kept = classes[self.centre_labels_], copy(self)
        for name in "classes_", "log_prior_", "coef_", "intercept_", "dual_":
            setattr(kept, name, getattr(kept, name)[..., classes])
        kept.centre_labels_ = (np.cumsum(classes) - 1)[self.centre_labels_]
        for name in "centres_", "sizes_", "centre_labels_", "dual_":
            setattr(kept, name, getattr(kept, name)[centres])
        return kept if classes.sum() > 1 else None

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _stretched(self, X: Any, power: int = 1) -> Any:
        """Partly whiten the rows, so that correlated features do not dominate distances. A `power` of -1 undoes it."""
        return X + X @ like(X, self.axes_.T * (self.stretch_**power - 1)) @ like(X, self.axes_)

    def _distances(self, X: Any) -> Any:
        if self.sizes_ is None:
            # Models of formats 1 and 2 were fitted with the Manhattan distance.
            return cdist(X, self.centres_, "cityblock")
        return array_namespace(X).sqrt(squared_distances(X, self.centres_, _SMOOTHING * self.n_features_in_))

    def _kernel_scores(self, X: Any) -> tuple[Any, Any]:
        """Return the regression's outputs, and each row's distance from its nearest centre."""
        xp = array_namespace(X)
        if isinstance(X, np.ndarray) and len(X) > _BLOCK:
            blocks = map(self._kernel_scores, np.split(X, range(_BLOCK, len(X), _BLOCK)))
            outputs, nearest = (np.hstack([part.T for part in parts]).T for parts in zip(*blocks, strict=True))
            return outputs, nearest
        distances = self._distances(X if self.sizes_ is None else self._stretched(X))
        nearest = xp.min(distances, axis=1, keepdims=True)
        distances *= -1 / self.width_
        return xp.exp(distances) @ like(X, self.dual_), nearest

    def _held_out_blend(self, X: Floats, labels: Integers, weights: Floats, groups: Any) -> Floats:
        """Fit both models, and return the weights of their scores and of the prior, learned on held-out rows."""
        # With several groups this is grouped cross-validation, and otherwise leave-one-out.
        blocks = np.zeros(len(X), int) if groups is None else np.unique(groups, return_inverse=True)[1] % _GROUP_FOLDS
        by_group = blocks.any()
        if by_group:
            rows = cluster(X, labels)[0]
            scores = np.zeros((2, len(rows), len(self.classes_)))
            for block in np.unique(blocks[rows]):
                seen, held_out = blocks != block, blocks[rows] == block
                self._fit_linear(X[seen], labels[seen], weights[seen])
                self._fit_kernel(X[seen], labels[seen])
                unseen = X[rows[held_out]]
                scores[:, held_out] = unseen @ self.coef_ + self.intercept_, self._kernel_scores(unseen)[0]
        linear = self._fit_linear(X, labels, weights)
        rows, left_out = self._fit_kernel(X, labels)
        if not by_group:
            scores, blocks = np.array([linear[rows], left_out()]), np.arange(len(X))
        # A class that lies entirely in one fold is never both trained on and held out, so its rows are skipped.
        pairs = np.unique(np.column_stack([labels, blocks])[rows], axis=0)
        usable = np.bincount(pairs[:, 0], minlength=len(self.classes_))[labels[rows]] > 1
        return _blend(scores[:, usable], labels[rows][usable], weights[rows][usable], self.log_prior_)

    def _fit_linear(self, X: Floats, labels: Integers, weights: Floats) -> Floats:
        """Fit the discriminant and the principal axes. Return scores with each row left out of its own class mean."""
        members = (labels == np.arange(len(self.classes_))[:, None]) * weights
        counts = members.sum(axis=1)
        means = members @ X / np.maximum(counts, 1e-300)[:, None]
        residuals = (X - means[labels]) * np.sqrt(weights)[:, None]
        shrinkage = max(ledoit_wolf_shrinkage(residuals, assume_centered=True) if len(X) > 1 else 1, _LEAST_SHRINKAGE)
        # The size of the SVD is the lesser of rows and features, whereas a covariance matrix could be huge.
        _, singular, axes = np.linalg.svd(residuals / np.sqrt(len(X)), full_matrices=False)
        base = shrinkage * max((singular**2).sum() / X.shape[1], _LEAST_SHRINKAGE)
        variances = singular[: min(_AXES, max(len(X) // LEAST_ROWS, 1))] ** 2 + _LEAST_VARIANCE * base / shrinkage
        self.axes_, self.stretch_ = axes[: len(variances)], (variances[-1] / variances) ** 0.25
        change = 1 / ((1 - shrinkage) * singular**2 + base) - 1 / base

        def whiten(rows: Floats) -> Floats:
            return rows / base + (rows @ axes.T * change) @ axes

        self.coef_ = whiten(means).T
        self.intercept_ = -(means * self.coef_.T).sum(axis=1) / 2
        scores, offsets = X @ self.coef_ + self.intercept_, X - means[labels]
        stretch = counts[labels] / np.maximum(counts[labels] - weights, weights)
        scores[np.arange(len(X)), labels] -= (stretch**2 - 1) * (offsets * whiten(offsets)).sum(axis=1) / 2
        return scores

    def _fit_kernel(self, X: Floats, labels: Integers) -> tuple[Integers, Callable[[], Floats]]:
        """Fit the ridge regression. Return the rows that it used, and a function for their leave-one-out outputs."""
        X = self._stretched(X)
        rows, clusters = cluster(X, labels)
        self.centres_, self.sizes_ = centres_of(X[rows], clusters), np.bincount(clusters)
        self.centre_labels_ = labels[rows][np.unique(clusters, return_index=True)[1]]
        distances = self._distances(X[rows])
        self.width_ = _WIDTH * float(distances.mean())
        kernel = np.exp(distances / -self.width_)
        system = kernel.T @ kernel, _RIDGE * np.exp(self._distances(self.centres_) / -self.width_)
        targets = np.eye(len(self.classes_))[labels[rows]]
        self.dual_ = ridge_solve(*system, kernel.T @ targets)
        # Leaving a row out of a cluster of n moves the centre n / (n - 1) times as far from that row.
        own, sizes = (np.arange(len(rows)), clusters), self.sizes_[clusters]
        distances[own] = np.where(sizes > 1, distances[own] * sizes / np.maximum(sizes - 1, 1), distances.max())
        self.reach_ = float(np.quantile(distances.min(axis=1), _OUTLIER_QUANTILE))

        def left_out() -> Floats:
            """Return the leave-one-out outputs, by the Sherman-Morrison formula."""
            moved, influence = np.exp(distances / -self.width_), kernel @ ridge_solve(*system, np.eye(len(self.dual_)))
            errors = (targets - kernel @ self.dual_) / (1 - (influence * kernel).sum(axis=1, keepdims=True))
            return moved @ self.dual_ - (influence * moved).sum(axis=1, keepdims=True) * errors

        return rows, left_out


def _rooted(X: Any, features: Booleans) -> Any:
    xp = array_namespace(X)
    return xp.where(like(X, features), xp.sign(X) * xp.sqrt(xp.abs(X)), X)


def _skewed_features(X: Floats) -> Booleans:
    """Mark the long-tailed features, such as counts, that a signed square root makes less skewed."""
    forms = X, _rooted(X, np.ones(X.shape[1], dtype=bool))
    plain, rooted = (np.abs((StandardScaler().fit_transform(form) ** 3).mean(axis=0)) for form in forms)
    return (np.abs(np.sign(X).mean(axis=0)) >= _ONE_SIGN * (X != 0).mean(axis=0)) & (rooted < plain - _LESS_SKEW)


def _blend(scores: Floats, labels: Integers, weights: Floats, log_prior: Floats) -> Floats:
    """Return the weights of the linear scores, kernel scores and log prior that minimise a penalised log loss."""
    terms = np.concatenate([scores, np.broadcast_to(log_prior, (1, *scores.shape[1:]))])
    truth = labels[:, None] == np.arange(len(log_prior))
    usual, spread = np.array([0.1, 4.0, 0.5]), np.array([0.3, 4.0, 1.0])

    def loss(x: Floats) -> tuple[float, Floats]:
        logits = np.tensordot(usual + spread * x, terms, axes=1)
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(logits)
        total = odds.sum(axis=1)
        gradient = np.tensordot(terms, weights[:, None] * (odds / total[:, None] - truth), axes=2)
        return weights @ (np.log(total) - logits[truth]) + x @ x / 2, spread * gradient + x

    bounds = [(low, None) for low in -usual / spread]
    return usual + spread * minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=bounds).x
