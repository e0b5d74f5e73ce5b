"""Tell whether a batch is like the training rows, has another mix of classes, or has sources that have moved.

Under a new mix (label shift) the mean of any statistic of the reports is still some mixture of its class means. So the
closest such mixture is found, and a source whose mean is far from it has moved.
"""

from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from scipy.special import chdtri

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS, NOTABLE_SHARE, RARE_SHARE, STRONG_EVIDENCE
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.shift.fading import centred_logs
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import Reports

Shift = Literal["none", "classes", "sources"]

#: A source has moved if the mean square of its statistics' shifts, in standard deviations within a class, is above
#: this and above what chance gives at the second number's level.
LEAST_MOVE: Final = 0.05
MOVE_LEVEL: Final = 1e-3
#: An estimated mix of classes is drawn towards that of training by so many rows.
MIX_PRIOR_ROWS: Final = 10
#: So many rows, of training or of a batch, are enough to describe it.
MOST_ROWS: Final = 2000
#: With more classes than this, the mixture would take too long to find, and no source counts as moved.
MOST_CLASSES = 1000

_MIX_ROUNDS = 50


def posterior_of(model: FittedModel, reports: Reports) -> Floats:
    """Return the model's answers under the classes' shares in training, whatever its prior is."""
    parameters = replace(model.parameters, prior=model.trust.class_shares)
    return model.fused(Messages(parameters, reports), reports.present)


def sample(count: int, most: int = MOST_ROWS) -> Integers:
    """Return the positions of at most so many random rows, in order."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def with_mix(posterior: Floats, ratios: Floats) -> Floats:
    """Multiply each class's prior by a ratio."""
    joint = posterior * ratios + 1e-300
    return joint / joint.sum(axis=1, keepdims=True)


def balancing_ratios(posterior: Floats, shares: Floats, weights: Floats | None = None) -> Floats:
    """Return the ratios of the priors under which the rows' mean posterior is `shares` (Sinkhorn's iteration)."""
    ratios = np.ones(len(shares))
    for _ in range(_MIX_ROUNDS):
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
    """Held-out training rows, to compare a batch with.

    `memberships` is (rows, classes): each row's label, or its `posterior` where it has none. `weights` average 1.
    `means` and `variances` are those of each source's statistics, as (sources, classes, statistics), and `sizes` the
    (sources, classes) numbers of rows behind them. Multiplied by `calibration`, the posterior averages to `mix`.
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
        # All kept rows are held out, since each fold's tables leave out the whole fold.
        reports = state.held_out().take(sample(len(state.rows.labels)))
        weights = reports.weights / reports.weights.mean()
        posterior = posterior_of(model, reports)
        # A fusion that was learned from pseudo-labels is unsure on purpose, and its decisions are those labels.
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
        for _ in range(_MIX_ROUNDS):
            counts = with_mix(calibrated, mix / self.mix).sum(axis=0) + MIX_PRIOR_ROWS * self.mix
            mix = counts / counts.sum()
        # The likelihood ratio is deflated because the training rows' own mix and calibration are estimates too.
        evidence = 2 * np.log(calibrated @ (mix / self.mix)).sum() / (1 + len(posterior) / len(self.weights))
        is_new_mix = evidence > chdtri(max(len(mix) - 1, 1), RARE_SHARE)
        # Sources that have moved can feign a new mix, so it is then believed only as far as it explains their reports.
        believed = (explained**2 if moved.any() else 1) * is_new_mix
        estimate = self.model.trust.class_shares * self.calibration * mix / self.mix
        prior = estimate**believed * self.model.prior ** (1 - believed)
        prior /= prior.sum()
        new, old = ((posterior * (p / self.model.trust.class_shares)).argmax(axis=1) for p in (prior, self.model.prior))
        shift: Shift = "sources" if moved.any() else "classes" if is_new_mix else "none"
        return Finding(shift, moved, mix, prior, np.count_nonzero(new != old) / max(len(new), 1))

    def _moved(self, reports: Reports) -> tuple[Booleans, float]:
        """Mark the sources that have moved, and return the share of all movement that a new mix explains."""
        counts = reports.present.sum(axis=1)
        judged = (counts >= AMPLE_ROWS) & (self.sizes.sum(axis=1) >= AMPLE_ROWS)
        moved = np.zeros(len(judged), dtype=bool)
        if not judged.any() or len(self.mix) > MOST_CLASSES:
            return moved, 1.0
        statistics = _statistics(reports)
        weights = (reports.present / np.maximum(counts, 1)[:, None])[:, None, :]
        mean, square = ((weights @ values)[judged, 0] for values in (statistics, np.square(statistics)))
        means, variances, sizes = self.means[judged], self.variances[judged], self.sizes[judged, :, None]
        # A source with few different reports can have next to no variance, so a little is added.
        within = (variances * sizes).sum(axis=1) / sizes.sum(axis=1) + RARE_SHARE
        design = (means / np.sqrt(within)[:, None]).transpose(0, 2, 1).reshape(-1, len(self.mix))
        target = (mean / np.sqrt(within)).ravel()
        shares = _closest_mixture(design, target)
        moves = ((design @ shares - target) ** 2).reshape(within.shape).mean(axis=1)
        of_training = (shares[:, None] ** 2 * (variances + within[:, None] / (sizes + 1)) / (sizes + 1)).sum(axis=1)
        # A sample of a statistic with long tails usually understates its variance, so training has a say in that too.
        variance = np.maximum(square - mean**2, shares @ (variances + means**2) - (shares @ means) ** 2)
        noise = ((variance / counts[judged, None] + of_training) / within).mean(axis=1)
        # A source's statistics are correlated, so they count for about half as many independent ones.
        freedom = len(self.mix) / 2
        moved[judged] = moves > LEAST_MOVE + noise * chdtri(freedom, MOVE_LEVEL / judged.sum()) / freedom
        return moved, float(1 - min(moves.mean() / (np.mean((design @ self.mix - target) ** 2) + 1e-12), 1))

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
    """Return (sources, rows, classes + 1) statistics: the centred log probabilities, and their length."""
    logs = centred_logs(reports.probabilities)
    return np.concatenate([logs, np.sqrt(np.einsum("srk,srk->sr", logs, logs))[..., None]], axis=2)
