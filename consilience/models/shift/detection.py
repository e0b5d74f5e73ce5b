"""Classify a batch as unchanged, as label shift, or as drift in some sources.

Under label shift, the mean of any statistic of the reports is still a mixture of its class means in training. So the
closest such mixture is fitted, and a source has drifted ("moved") if its mean is far from that mixture.
"""

from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from scipy.special import chdtri

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.analysis import diagnosis
from consilience.models.constants import AMPLE_ROWS, NOTABLE_SHARE, RARE_SHARE, STRONG_EVIDENCE
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.shift.fading import centred_logs, without_fading
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import Reports

Shift = Literal["none", "classes", "sources"]

#: A source has drifted if the mean squared shift of its statistics, in within-class standard deviations, exceeds the
#: sampling noise by this much.
LEAST_MOVE: Final = 0.05
#: The significance level at which the sampling noise is bounded.
MOVE_LEVEL: Final = 1e-3
#: An estimated class distribution is shrunk towards that of training by this many pseudo-rows.
MIX_PRIOR_ROWS: Final = 10
#: The size of the sample that describes the training rows or a batch.
MOST_ROWS: Final = 2000
#: With more classes than this, fitting the mixture would take too long, so the reports are not tested for drift.
MOST_CLASSES = 1000

_ITERATIONS = 50


def posterior_of(model: FittedModel, reports: Reports) -> Floats:
    """Return the model's probabilities with the training class distribution in place of its prior."""
    parameters = replace(model.parameters, prior=model.trust.class_shares)
    return model.fused(Messages(parameters, reports), reports.present)


def sample(count: int, most: int = MOST_ROWS) -> Integers:
    """Return the sorted positions of at most `most` random rows."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def with_mix(posterior: Floats, ratios: Floats) -> Floats:
    """Return the posterior after each class's prior has been multiplied by its ratio."""
    joint = posterior * ratios + 1e-300
    return joint / joint.sum(axis=1, keepdims=True)


def balancing_ratios(posterior: Floats, shares: Floats, weights: Floats | None = None) -> Floats:
    """Return the ratios of the priors under which the rows' mean posterior is `shares` (Sinkhorn's iteration)."""
    ratios = np.ones(len(shares))
    for _ in range(_ITERATIONS):
        ratios = ratios * shares / np.maximum(np.average(with_mix(posterior, ratios), 0, weights), 1e-12)
        ratios = np.maximum(ratios / ratios.max(), 1e-100)
    return ratios


class Finding(NamedTuple):
    """How a batch differs from the training rows.

    `moved` marks the sources that have drifted. `mix` is the batch's estimated class distribution, and `prior` is the
    class prior to use for it. `changed_decisions` is the fraction of rows whose decision that prior would change.
    """

    shift: Shift
    moved: Booleans
    mix: Floats
    prior: Floats
    changed_decisions: float


@dataclass(frozen=True)
class Baseline:
    """Statistics of the held-out training rows, with which a batch is compared.

    Attributes
    ----------
    weights : (rows,) array
        The rows' weights, scaled to average 1.
    memberships : (rows, classes) array
        Each row's one-hot label, or its `posterior` if it has no label.
    means, variances : (sources, classes, statistics) arrays
        The moments of each source's statistics within each class.
    sizes : (sources, classes) array
        The number of rows behind those moments.
    mix, calibration : (classes,) arrays
        The class distribution, and the prior ratios under which the mean posterior equals it.
    """

    model: FittedModel
    reports: Reports
    weights: Floats
    posterior: Floats
    memberships: Floats
    means: Floats
    variances: Floats
    sizes: Floats
    mix: Floats
    calibration: Floats

    @classmethod
    def of(cls, model: FittedModel, state: TrainingState) -> Self:
        # The whole validation sample counts as held out, since each fold is looked up in tables that leave it out.
        reports = state.held_out().take(sample(len(state.rows.labels)))
        weights = reports.weights / reports.weights.mean()
        posterior = posterior_of(model, reports)
        # A fusion learned from pseudo-labels is deliberately underconfident, so its decisions are used as the labels.
        labels = (posterior.argmax(axis=1) if state.adaptation and state.adaptation.origin else reports.labels)[:, None]
        memberships = np.where(labels >= 0, labels == np.arange(len(model.classes)), posterior)
        statistics = _statistics(reports)
        by_class = (memberships.T * weights)[None] * reports.present[:, None, :]
        sizes = by_class.sum(axis=2)
        means, squares = (by_class @ statistics**n / np.maximum(sizes, 1e-9)[..., None] for n in (1, 2))
        mix = (weights @ memberships + 1) / (len(weights) + len(model.classes))
        calibration = balancing_ratios(posterior, mix, weights)
        variances = np.maximum(squares - means**2, 0)
        return cls(model, reports, weights, posterior, memberships, means, variances, sizes, mix, calibration)

    def examine(self, reports: Reports, posterior: Floats) -> Finding:
        """Compare a batch with the training rows, given its `posterior_of`."""
        moved, explained = self._moved(reports)
        if not moved.any():
            moved, explained = self._moved_apart(reports), 0.0
        calibrated = with_mix(posterior, self.calibration)
        mix = self.mix
        # Expectation maximisation (Saerens, Latinne and Decaestecker 2002).
        for _ in range(_ITERATIONS):
            counts = with_mix(calibrated, mix / self.mix).sum(axis=0) + MIX_PRIOR_ROWS * self.mix
            mix = counts / counts.sum()
        # The likelihood-ratio statistic is deflated, because `self.mix` and `self.calibration` are estimates too.
        evidence = 2 * np.log(calibrated @ (mix / self.mix)).sum() / (1 + len(posterior) / len(self.weights))
        is_new_mix = evidence > chdtri(max(len(mix) - 1, 1), RARE_SHARE)
        # Drift can imitate label shift, so under drift the new prior is used only as far as it explains the reports.
        credibility = (explained**2 if moved.any() else 1) * is_new_mix
        estimate = self.model.trust.class_shares * self.calibration * mix / self.mix
        prior = estimate**credibility * self.model.prior ** (1 - credibility)
        prior /= prior.sum()
        new, old = ((posterior * (p / self.model.trust.class_shares)).argmax(axis=1) for p in (prior, self.model.prior))
        if is_new_mix and not moved.any():
            # Label shift leaves the sources' agreement within each class as it was, and drift does not.
            # The fusion itself allows for a minority of failing sources.
            failing = self.new_faults(reports, mix)["failing"]
            moved = failing & (failing.mean() > 0.5)
        shift: Shift = "sources" if moved.any() else "classes" if is_new_mix else "none"
        return Finding(shift, moved, mix, prior, np.count_nonzero(new != old) / max(len(new), 1))

    def new_faults(self, reports: Reports, mix: Floats) -> dict[str, Array]:
        """Compare the sources' disagreement with that of training rows that are weighted to the class distribution."""
        old = replace(self.reports, weights=self.weights * (self.memberships @ (mix / self.mix)))
        return diagnosis.changes(without_fading(self.model.parameters), old, reports)

    def _moved(self, reports: Reports) -> tuple[Booleans, float]:
        """Mark the sources whose reports have drifted, and return the fraction of the change due to label shift."""
        counts = reports.present.sum(axis=1)
        testable = (counts >= AMPLE_ROWS) & (self.sizes.sum(axis=1) >= AMPLE_ROWS)
        moved = np.zeros(len(testable), dtype=bool)
        if not testable.any() or len(self.mix) > MOST_CLASSES:
            return moved, 1.0
        statistics = _statistics(reports)
        weights = (reports.present / np.maximum(counts, 1)[:, None])[:, None, :]
        mean, square = ((weights @ values)[testable, 0] for values in (statistics, np.square(statistics)))
        means, variances, sizes = self.means[testable], self.variances[testable], self.sizes[testable, :, None]
        # A source with few distinct reports can have almost no variance, so a little is added.
        within = (variances * sizes).sum(axis=1) / sizes.sum(axis=1) + RARE_SHARE
        design = (means / np.sqrt(within)[:, None]).transpose(0, 2, 1).reshape(-1, len(self.mix))
        target = (mean / np.sqrt(within)).ravel()
        shares = _closest_mixture(design, target)
        distances = ((design @ shares - target) ** 2).reshape(within.shape).mean(axis=1)
        training_noise = (shares[:, None] ** 2 * (variances + within[:, None] / (sizes + 1)) / (sizes + 1)).sum(axis=1)
        # A sample of a heavy-tailed statistic usually understates its variance, so the training variance is a lower
        # bound.
        variance = np.maximum(square - mean**2, shares @ (variances + means**2) - (shares @ means) ** 2)
        noise = ((variance / counts[testable, None] + training_noise) / within).mean(axis=1)
        # A source's statistics are correlated, so they count for about half as many independent ones.
        freedom = len(self.mix) / 2
        moved[testable] = distances > LEAST_MOVE + noise * chdtri(freedom, MOVE_LEVEL / testable.sum()) / freedom
        return moved, float(1 - min(distances.mean() / (np.mean((design @ self.mix - target) ** 2) + 1e-12), 1))

    def _moved_apart(self, reports: Reports) -> Booleans:
        """Mark the sources whose readings no longer fit a term that compares them, such as the covariance term.

        Drift in the difference of two sensors need not show in the reports of either, and would pass for label shift.
        """
        moved = np.zeros(len(reports.present), dtype=bool)
        if not reports.numbers or reports.present.shape[1] < AMPLE_ROWS:
            return moved
        for term in self.model.terms:
            if hasattr(term, "misfit"):
                old, new = term.misfit(self.reports), term.misfit(reports)
                # Label shift alone can raise the mean misfit to at most that of the class which fits worst.
                usual = (self.memberships.T @ old / (self.memberships.sum(axis=0)[:, None] + 1)).max(axis=0)
                noise = STRONG_EVIDENCE * new.std(axis=0) / np.sqrt(len(new))
                moved |= new.mean(axis=0) - usual > NOTABLE_SHARE + noise
        return moved


def _closest_mixture(design: Floats, target: Floats) -> Floats:
    """Return the non-negative weights, summing to 1, that bring `design @ weights` closest to the `target`."""
    # A heavy penalty enforces the sum. The normal equations reduce the tall problem to a much faster square one.
    penalty = 1e4 * len(target)
    gram = design.T @ design + penalty
    root = np.linalg.cholesky(gram + 1e-12 * np.diag(gram.diagonal()))
    return nnls(root.T, solve_triangular(root, target @ design + penalty, lower=True))[0]


def _statistics(reports: Reports) -> Floats:
    """Return (sources, rows, classes + 1) statistics: the centred log probabilities, and their norm."""
    logs = centred_logs(reports.probabilities)
    return np.concatenate([logs, np.sqrt(np.einsum("srk,srk->sr", logs, logs))[..., None]], axis=2)
