"""Label a batch whose sources have drifted, by co-training (Blum and Mitchell 1998) on the sources' reports.

The sources are split into random halves. Each half fits a linear discriminant to the other half's soft labels, and then
produces its own. The class means and the covariance are shrunk towards those of training. Any true labels are held
fixed, and their residuals are spread to similar rows by kernel ridge regression.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Self

import numpy as np
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import euclidean_distances

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.constants import RARE_SHARE
from consilience.models.shift.detection import Baseline, with_mix
from consilience.models.shift.fading import centred_logs
from consilience.models.trust.reports import Reports

#: The number of alternating steps in one run, and the number of runs that are averaged for each start.
STEPS: Final = 10
RUNS: Final = 3
#: The number of pseudo-rows by which each class mean, and the covariance, are shrunk towards those of training.
MEAN_PRIOR_ROWS: Final = 2
COVARIANCE_PRIOR_ROWS: Final = 50
#: Added to the variance of each standardised feature.
DISCRIMINANT_RIDGE: Final = 0.05
#: A half's log odds are multiplied by this. Soft labels blur the class means, so they would otherwise flatten at each
#: step.
SHARPENING: Final = 2.0
#: Runs are weighted by how far their halves agree beyond chance. The first start is included as a run with this
#: agreement.
LEAST_AGREEMENT: Final = 0.1
#: The ridge penalty of the regression that spreads the labels' residuals.
SPREADING_RIDGE: Final = 0.3
#: One label chosen by clustering is worth this many random labels for finding every class in the batch.
SPREAD_LABELS: Final = 3
#: The limit on sources times classes. The covariance has the square of that many entries.
MOST_FEATURES = 1000


def features_of(reports: Reports, baseline: Baseline) -> Floats:
    """Return (rows, sources * classes) centred log probabilities, standardised as in training, and 0 where missing."""
    known = centred_logs(baseline.reports.probabilities)
    present = baseline.reports.present[..., None]
    count = np.maximum(present.sum(axis=1, keepdims=True), 1)
    centre = (known * present).sum(axis=1, keepdims=True) / count
    scale = np.sqrt(((known - centre) ** 2 * present).sum(axis=1, keepdims=True) / count) + 0.01
    standard = (centred_logs(reports.probabilities) - centre) / scale * reports.present[..., None]
    return standard.transpose(1, 0, 2).reshape(standard.shape[1], -1)


def representatives(features: Floats, count: int) -> Integers:
    """Return the row nearest to each of `count` k-means centres, largest cluster first, padded with random rows."""
    distinct, first, copies = np.unique(features, axis=0, return_index=True, return_counts=True)
    clusters = KMeans(min(count, len(distinct)), n_init=max(100 // count, 1), random_state=0)
    members = clusters.fit_predict(distinct, sample_weight=copies)
    distances = ((distinct - clusters.cluster_centers_[members]) ** 2).sum(axis=1)
    order = np.lexsort((distances, members))
    nearest = order[np.unique(members[order], return_index=True)[1]]
    chosen = first[nearest[np.argsort(-np.bincount(members, copies)[members[nearest]], kind="stable")]]
    others = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(features)), chosen))
    return np.append(chosen, others[: count - len(chosen)])


@dataclass(frozen=True)
class CoTrainer:
    """The (classes, features) means, the within-class covariance and the log class prior of the training rows."""

    means: Floats
    covariance: Floats
    log_shares: Floats

    @classmethod
    def of(cls, baseline: Baseline) -> Self:
        features, weights = features_of(baseline.reports, baseline), baseline.weights
        members = baseline.memberships * weights[:, None]
        means = members.T @ features / (members.sum(axis=0)[:, None] + 1)
        scatter = _scatter((features.T * weights) @ features, members.T @ features, members.sum(axis=0), means)
        return cls(means, scatter / len(features), np.log(baseline.mix))

    def soft_labels(self, features: Floats, starts: Sequence[Floats], labels: Integers) -> tuple[Floats, float]:
        """Return the mean (rows, classes) posterior of runs from each of the `starts`. `labels` has -1 for unknown.

        Also return how far the halves agreed in the end, as the median of Cohen's kappa over the runs.
        """
        classes = len(self.means)
        sources = features.shape[1] // classes
        known = labels >= 0
        truth = np.eye(classes)[labels[known]]
        smoother, gram = _smoother(features, known), features.T @ features
        plausibility = _plausibility(truth.sum(axis=0), np.exp(self.log_shares))
        rng = np.random.default_rng(0)

        def anchored(posterior: Floats) -> Floats:
            if not known.any():
                return posterior
            posterior = with_mix(posterior, plausibility)
            posterior = np.maximum(posterior + smoother @ (truth - posterior[known]), 1e-4)
            posterior[known] = truth
            return posterior / posterior.sum(axis=1, keepdims=True)

        # If the halves are too weak to train each other, a run ends in uniform probabilities and gets no weight.
        answers, agreements = [anchored(starts[0])], [LEAST_AGREEMENT]
        kappas = []
        for start in [*starts] * RUNS:
            previous = posterior = anchored(start)
            # A run's class prior is that of its start, capped by that of training. With a free prior, one class could
            # absorb all rows. With the training prior, a class that is absent from the batch would claim some.
            log_shares = np.log(np.minimum(posterior.mean(axis=0), np.exp(self.log_shares)) + 1e-9)
            for step in range(STEPS * (sources > 1)):
                if step % 2 == 0:
                    half = rng.permutation(sources) % 2
                columns = np.flatnonzero(np.repeat(half == step % 2, classes))
                logits = self._logits(features, gram, posterior, columns) + log_shares
                previous, posterior = posterior, anchored(softmax(SHARPENING * logits, axis=1))
            logits = self._logits(features, gram, (previous + posterior) / 2, np.arange(len(gram))) + log_shares
            answers.append(softmax(logits, axis=1))
            agreement = (previous * posterior).sum(axis=1).mean()
            by_chance = previous.mean(axis=0) @ posterior.mean(axis=0)
            agreements.append(max(agreement - 1 / classes, 0))
            kappas.append((agreement - by_chance) / max(1 - by_chance, 1e-9))
        return anchored(np.average(answers, axis=0, weights=np.square(agreements))), float(np.median(kappas))

    def _logits(self, features: Floats, gram: Floats, posterior: Floats, columns: Integers) -> Floats:
        """Fit a linear discriminant on some `columns`, and return its (rows, classes) logits."""
        block = np.ix_(columns, columns)
        counts, sums = posterior.sum(axis=0), (posterior.T @ features)[:, columns]
        means = (sums + MEAN_PRIOR_ROWS * self.means[:, columns]) / (counts + MEAN_PRIOR_ROWS)[:, None]
        scatter = _scatter(gram[block], sums, counts, means) + COVARIANCE_PRIOR_ROWS * self.covariance[block]
        covariance = scatter / (counts.sum() + COVARIANCE_PRIOR_ROWS) + DISCRIMINANT_RIDGE * np.eye(len(columns))
        weights = np.zeros((len(gram), len(means)))
        weights[columns] = np.linalg.solve(covariance, means.T)
        return features @ weights - (means.T * weights[columns]).sum(axis=0) / 2


def _scatter(gram: Floats, sums: Floats, counts: Floats, means: Floats) -> Floats:
    """Return the scatter of rows about their class `means`, from their products and each class's sum and count."""
    return gram - sums.T @ means - means.T @ sums + (means.T * counts) @ means


def _plausibility(counts: Floats, shares: Floats) -> Floats:
    """Return a factor on each class's prior: 1 if it has a label, or else the chance that the labels missed it.

    Without this, a class that is absent from the batch would claim some stray cluster. If most classes have no label,
    the labels may have been selected by class, so all factors are 1.
    """
    if 2 * np.count_nonzero(counts) <= len(counts):
        return np.ones(len(counts))
    return np.where(counts > 0, 1, np.maximum((1 - shares) ** (SPREAD_LABELS * counts.sum()), RARE_SHARE))


def _smoother(features: Floats, known: Booleans) -> Floats:
    """Return the (rows, known rows) smoother of a Gaussian kernel ridge regression, scaled to the labels' spacing."""
    if not known.any():
        return np.empty((len(features), 0))
    distances = euclidean_distances(features, features[known], squared=True)
    kernel = np.exp(-distances / (2 * np.sort(distances, axis=1)[:, :2].mean() + 1e-9))
    return np.linalg.solve(kernel[known] + SPREADING_RIDGE * np.eye(known.sum()), kernel.T).T
