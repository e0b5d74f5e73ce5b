"""Learn the covariance term, and test it on held-out rows. A cheap first trial rejects it for most data sets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Final, NamedTuple, TypeVar

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize, minimize_scalar
from scipy.sparse import csr_array
from scipy.special import entr

from consilience.core.arrays import log_softmax
from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.inference.scatter import Expected, centre_and_scale, huber_weights
from consilience.models.constants import AMPLE_ROWS, TELLING_ROWS
from consilience.models.learning.significance import wins
from consilience.models.trust.messages import Messages, combine
from consilience.models.trust.parameters import HeldOut, TermInputs
from consilience.models.trust.reports import Reports

if TYPE_CHECKING:
    from consilience.models.terms.covariance import CovarianceTerm

#: The readings' degrees of freedom.
DOF: Final = 8.0
#: The term reads no more columns than this. It takes the narrowest sources first.
MOST_COLUMNS: Final = 200
#: The ridge penalties to try, as fractions of each column's variance. The class may show only in a tiny difference.
RIDGES: Final = 1e-7, 1e-5, 1e-3, 0.1
#: The term must reduce the held-out loss by this fraction, and by this fraction of the prior's entropy.
LEAST_SAVING: Final = 0.15
LEAST_ENTROPY_SAVING: Final = 0.005
#: The gain must also exceed this many standard errors. The bar is low, because a small loss comes from a few runs of
#: rows and is noisy.
LEAST_ERRORS: Final = 1.0
#: The fraction of rows that get full weight in the robust scatter, and the fraction that lie within `reach`.
FULL_WEIGHT_SHARE: Final = 0.85
REACHED_SHARE: Final = 0.99
#: Consecutive rows of one class share an offset. Few such runs are seen, so the offsets are added to the scatter again
#: with this weight.
RUN_WEIGHT: Final = 3.0

_TRIAL_ROWS, _SHORTEST_RUN = 1500, 5
# With missing values, EM takes this many steps. `_WORK` bounds the arithmetic of a step, and so the number of
# missingness patterns.
_EM_STEPS, _WORK = 8, 2e8

_Term = TypeVar("_Term", bound="CovarianceTerm")


class _Model(NamedTuple):
    """The (columns, classes) `means`, and the scatter's `variances` along its principal `axes`."""

    means: Floats
    variances: Floats
    axes: Floats


def learn(kind: type[_Term], held_out: HeldOut) -> _Term | None:
    """Return the term, if held-out rows show a large gain over the sources and the earlier terms."""
    parameters, reports, settings = held_out.parameters, held_out.reports, held_out.settings
    shares = parameters.trust.class_shares
    numeric = _selected_sources(reports.numbers, settings.order)
    if not settings.joint or len(numeric) < 2 or len(reports.labels) < 2 * TELLING_ROWS:
        return None
    values = np.hstack([reports.numbers[at] for at in numeric])
    centre, scale = centre_and_scale(values[:: 1 + len(values) // _TRIAL_ROWS])
    widths = tuple(reports.numbers[at].shape[1] for at in numeric)
    term = kind(
        sources=len(reports.present),
        numeric=numeric,
        widths=widths,
        shares=shares,
        centre=centre,
        scale=np.where(scale > 0, scale, 1),
        dof=DOF,
        log_odds=float(np.log(max(settings.robustness, 1e-3) / len(numeric))),
    )
    readings, complete = term.standardised(reports.numbers, reports.present)
    rows = _usable_rows(complete, readings.shape[1])
    reports, readings, complete = reports.take(rows), readings[rows], complete[rows]
    folds = np.unique(reports.folds)
    counts = np.bincount(reports.labels, minlength=len(shares))
    if len(rows) < max(2 * TELLING_ROWS, 2 * readings.shape[1]) or counts.min() < AMPLE_ROWS / 2 or len(folds) < 2:
        return None

    tried = np.sort(np.random.default_rng(settings.seed).permutation(len(rows))[:_TRIAL_ROWS])
    trial = _Trial(term, held_out, reports.take(tried), _runs(reports)[tried])
    if trial.margin >= 1:
        return None
    filled, robust_weights, imputation_variance = _completed(
        readings, np.repeat(complete, widths, axis=1), reports, len(shares)
    )
    models = [
        _model(filled, robust_weights * (reports.folds != fold), imputation_variance, reports, shares) for fold in folds
    ]
    if (ridge := trial.best_ridge(filled[tried], dict(zip(folds.tolist(), models, strict=True)))) is None:
        return None

    models.append(_model(filled, robust_weights, imputation_variance, reports, shares))
    # The retained separation is measured from the weighted mean of the class means.
    middle = models[-1].means @ shares
    # An unrelated source may read like any row, so its distribution is fitted without robust weights.
    spread = np.clip(filled - middle, -5, 5)
    own = [
        np.atleast_2d(np.cov(part.T, aweights=reports.weights)) for part in np.split(spread, np.cumsum(widths)[:-1], 1)
    ]
    roots = [np.linalg.cholesky(part + ridge * np.eye(len(part))) for part in own]
    term = replace(
        term,
        centre=term.centre + term.scale * middle,
        own=block_diag(*map(np.linalg.inv, roots)),
        own_log_determinants=np.array([2 * np.log(root.diagonal()).sum() for root in roots]),
        folds=np.append(folds, MISSING),
        means=tuple(model.means - middle[:, None] for model in models),
        whitening=tuple((model.axes / np.sqrt(model.variances + ridge)).T for model in models),
    )
    return trial.tempered(_with_fault_sharpness(term, trial.reports, settings.robustness, settings.seed))


def _selected_sources(numbers: Mapping[int, Floats], order: Integers) -> tuple[int, ...]:
    """Return the positions of the narrowest sources that fit within the limit, in the order of their names."""
    complete = {at: np.isfinite(values).all(axis=1).sum() for at, values in numbers.items()}
    given = [at for at, rows in complete.items() if rows > max(complete.values()) / 4]
    given.sort(key=lambda at: (numbers[at].shape[1], order[at]))
    totals = np.cumsum([numbers[at].shape[1] for at in given])
    return tuple(sorted(given[: np.count_nonzero(totals <= MOST_COLUMNS)], key=lambda at: order[at]))


def _usable_rows(complete: Booleans, columns: int) -> Integers:
    """Return the rows with at least two complete sources, limited to the commonest patterns of missing values."""
    rows = np.flatnonzero(complete.sum(axis=1) > 1)
    if complete[rows].all():
        return rows
    _, pattern, counts = np.unique(np.packbits(complete[rows], axis=1), axis=0, return_inverse=True, return_counts=True)
    return rows[np.isin(pattern.ravel(), np.argsort(-counts, kind="stable")[: int(_WORK / columns**3)])]


def _runs(reports: Reports) -> Integers:
    """Number the runs of consecutive rows that have one class and are held out together."""
    return np.append(0, np.cumsum((np.diff(reports.labels) != 0) | (np.diff(reports.folds) != 0)))


def _means(values: Floats, weights: Floats, groups: Integers, count: int) -> tuple[Floats, Floats]:
    """Return the weighted mean of each group's rows, and their total weight."""
    totals = np.bincount(groups, weights, count).astype(float)
    members = csr_array((weights, groups, np.arange(len(groups) + 1)), shape=(len(groups), count))
    return members.T @ values / np.maximum(totals, 1e-12)[:, None], totals


def _completed(readings: Floats, observed: Booleans, reports: Reports, classes: int) -> tuple[Floats, Floats, Floats]:
    """Impute missing values by EM. Return the readings, each row's robust weight, and the imputation's covariance."""
    filled, imputation_variance = readings * observed, np.diag(1 - observed.mean(axis=0))
    robust_weights = reports.weights * huber_weights((filled**2).sum(axis=1), observed.sum(axis=1), 0.95)
    for _ in range(2 if observed.all() else _EM_STEPS):
        expected = _means(filled, robust_weights, reports.labels, classes)[0][reports.labels]
        errors = filled - expected
        scatter = (
            (errors.T * robust_weights) @ errors / robust_weights.sum()
            + imputation_variance
            + RIDGES[0] * np.eye(len(imputation_variance))
        )
        errors, distance, imputation_variance = Expected.of(errors, observed, robust_weights, scatter)
        filled = expected + errors
        robust_weights = reports.weights * huber_weights(distance, observed.sum(axis=1), FULL_WEIGHT_SHARE)
    return filled, robust_weights, imputation_variance


def _model(readings: Floats, weights: Floats, imputation_variance: Floats, reports: Reports, shares: Floats) -> _Model:
    """Estimate the class means and the pooled scatter from weighted rows."""
    means = _means(readings, weights, reports.labels, len(shares))[0]
    errors = readings - means[reports.labels]
    scatter = (errors.T * weights) @ errors
    runs = _runs(reports)
    if (long := np.bincount(runs) >= _SHORTEST_RUN).any():
        offsets, totals = _means(errors, weights, runs, len(long))
        scatter += RUN_WEIGHT * (offsets[long].T * totals[long]) @ offsets[long]
    variances, axes = np.linalg.eigh(scatter / weights.sum() + imputation_variance)
    return _Model(means.T, np.maximum(variances, 0), axes)


def _with_fault_sharpness(term: _Term, reports: Reports, robustness: float, seed: int) -> _Term:
    """Fit `fault_sharpness` to tell real rows from rows with one source resampled, and then set `reach`."""
    rng = np.random.default_rng(seed)
    rows = np.arange(len(reports.labels))
    failing, donors = rng.integers(len(term.numeric), size=len(rows)), rng.permutation(len(rows))
    numbers = {
        at: reports.numbers[at][np.where(failing == place, donors, rows)] for place, at in enumerate(term.numeric)
    }
    real, failed = (term.evidence(given, reports.present, reports.folds)[0] for given in (reports.numbers, numbers))

    def loss(log_sharpness: float) -> float:
        tried = replace(term, fault_sharpness=np.exp(log_sharpness))
        right = tried.chances(real)[:, 0], tried.chances(failed)[rows, 1 + failing]
        return -float(reports.weights @ (np.log(right[0] + 1e-3) + max(robustness, 1e-3) * np.log(right[1] + 1e-3)))

    found = minimize_scalar(loss, bounds=(-4, 0), options={"xatol": 0.05})
    term = replace(term, fault_sharpness=float(np.exp(found.x)))
    return replace(term, reach=float(np.quantile((term.chances(real) * real.surprise).sum(axis=1), REACHED_SHARE)))


class _Trial:
    """Some held-out rows with their posterior before this term, against which the term is tested."""

    def __init__(self, term: "CovarianceTerm", held_out: HeldOut, reports: Reports, runs: Integers) -> None:
        parameters = held_out.parameters
        self.reports, self._runs = reports, runs
        self._truth = np.arange(len(runs)), reports.labels
        self._weights = reports.weights / reports.weights.sum()
        messages, nu = Messages(parameters, reports).sent(reports.present)
        self._logits = combine(parameters, reports, messages, nu)
        earlier = self._logits - combine(replace(parameters, terms=()), reports, messages, nu)
        self._counted_evidence = term.said(TermInputs(reports, nu[..., None] * messages, nu > 0, term.shares, earlier))
        self._before = -self._logits[self._truth]
        self._loss = self._weights @ self._before + 1e-12
        #: The fraction of the loss that the term must save.
        self.margin = max(LEAST_SAVING, LEAST_ENTROPY_SAVING * entr(term.shares).sum() / self._loss)

    def best_ridge(self, readings: Floats, models: Mapping[int, _Model]) -> float | None:
        """Try each ridge, assuming that all sources work. Return the best, or None if it misses the margin."""
        distances = np.empty((len(RIDGES), *self._logits.T.shape))
        for fold, (means, variances, axes) in models.items():
            rows = self.reports.folds == fold
            rotated, means = axes.T @ readings[rows].T, axes.T @ means
            precisions = 1 / (variances + np.array(RIDGES)[:, None])
            cross = (precisions[:, None, :] * means.T) @ rotated
            distances[..., rows] = (precisions @ rotated**2)[:, None] - 2 * cross + (precisions @ means**2)[..., None]
        losses = [self._least_loss(-(DOF + readings.shape[1]) / 2 * np.log(DOF + np.abs(one))) for one in distances]
        return RIDGES[np.argmin(losses)] if 1 - min(losses) > self.margin else None

    def _least_loss(self, by_class: Floats) -> float:
        """Return the fraction of the loss left with the best `sharpness` and `replaced`, given log densities."""
        features = np.stack([by_class - by_class.max(axis=0), -self._counted_evidence.T])
        right = features[:, self._truth[1], self._truth[0]] @ self._weights

        def loss(x: Floats) -> tuple[float, Floats]:
            logs = log_softmax((self._logits.T + x[0] * features[0] + x[1] * features[1]).T)
            expected = features.reshape(2, -1) @ (np.exp(logs.T) * self._weights).ravel()
            return -self._weights @ logs[self._truth] / self._loss, (expected - right) / self._loss

        return minimize(loss, [0.3, 0.5], jac=True, bounds=[(0, 1), (0, 1)], options={"ftol": 1e-3}).fun

    def tempered(self, term: _Term) -> _Term | None:
        """Fit `sharpness` and `replaced` with all hypotheses, and return the term if its gain is still significant."""
        evidence, _ = term.evidence(self.reports.numbers, self.reports.present, self.reports.folds)

        def losses(x: Floats) -> Floats:
            message, exponent = replace(term, sharpness=x[0], replaced=x[1]).tempered(evidence, self._counted_evidence)
            return -log_softmax(self._logits + exponent[:, None] * message)[self._truth] / self._loss

        x = minimize(lambda x: self._weights @ losses(x), [0.3, 0.5], bounds=[(0, 1), (0, 1)], options={"ftol": 1e-4}).x
        if not wins(
            self._before / self._loss - losses(x), self._weights, LEAST_ERRORS, margin=self.margin, blocks=self._runs
        ):
            return None
        return replace(term, sharpness=float(x[0]), replaced=float(x[1]))
