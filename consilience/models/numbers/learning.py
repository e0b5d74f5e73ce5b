"""Learn a `NumberModel`: the sources' scatter matrix from all rows, and the regression from the labelled ones."""

from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.inference.scatter import Expected, centre_and_scale
from consilience.inference.student import distribution, log_density
from consilience.models.constants import TELLING_ROWS
from consilience.models.data.training import FOLDS
from consilience.models.numbers.model import (
    FAR_FROM_CENTRE,
    Hypotheses,
    NumberModel,
    Sources,
    inverse_link,
    variance_terms,
)
from consilience.models.numbers.regression import Regression
from consilience.models.numbers.scatter import LEAST_NOISE, Factor, full_scatter, one_factor

#: The candidate degrees of freedom of the readings' Student-t distribution.
DOFS: Final = 6.0, 3.0, 2.0, 1.0
#: A training reading is left out if its `fault` is above this.
SURE_FAULT: Final = 0.9
#: With fewer labels than this, only an offset is learned from them.
FEWEST_LABELS: Final = 4
#: In the consensus, a source's noise is at least this fraction of the median, since a duplicate source hides noise.
LEAST_NOISE_SHARE: Final = 0.5
#: The candidate degrees of freedom of the estimate's error.
TAILS: Final = 2, 4, 10
#: The prior standard deviation of the logarithm of each variance coefficient (`widths`).
WIDTH_SD: Final = 1.5
#: Held-out errors are optimistic, because the same rows chose the model. The variance is inflated by the factor 1 +
#: OPTIMISM_ROWS / labelled rows.
OPTIMISM_ROWS: Final = 6.0

# Rows are subsampled so that rows × sources² stays below `_CELLS`, within these bounds on their number.
_CELLS, _ROWS = 50_000_000, (2000, 50_000)
_ROWS_FOR_WIDTHS, _TRIMMED_VALUES = 1500, 3


class Rows(NamedTuple):
    """(rows, sources) `values`, and for each row its label or NaN, its weight and its group."""

    values: Floats
    labels: Floats
    weights: Floats
    groups: Integers

    def take(self, rows: Integers | Booleans) -> "Rows":
        return Rows(self.values[rows], self.labels[rows], self.weights[rows], self.groups[rows])


def learn(names: list[str], rows: Rows, robustness: float) -> NumberModel:
    """Fit the model. Rows with a weight of 0, or with no reading, are ignored."""
    rows = rows.take((rows.weights > 0) & np.isfinite(rows.values).any(axis=1))
    reported, labelled = np.isfinite(rows.values).sum(axis=0), int(np.isfinite(rows.labels).sum())
    most = int(np.clip(_CELLS // len(names) ** 2, *_ROWS))
    rows = rows.take(np.union1d(_sample(np.isfinite(rows.labels), most), _sample(np.isnan(rows.labels), most)))
    rows = rows._replace(weights=rows.weights / rows.weights.mean())
    centre, scale = centre_and_scale(rows.values)
    if not scale.any():
        raise ValueError("No source varies in the training rows, so nothing can be learned. Give rows that differ.")
    sources = Sources(
        names=names,
        used=scale > 0,
        centre=centre,
        scale=np.where(scale > 0, scale, 1),
        scatter=np.eye(len(names)),
        dof=DOFS[0],
        fault_rate=np.zeros(len(names)),
        allowance=np.full(len(names), max(robustness, 1e-3) / max(reported.sum() / reported.max(), 2)),
    )
    sources, factor, clean = _learn_sources(sources, rows)
    model = _consensus(sources, factor, reported, labelled)
    if not labelled:
        return model
    known = np.isfinite(rows.labels)
    return _learn_number(model, rows.take(known), clean[known])


def _sample(marked: Booleans, most: int) -> Integers:
    rows = np.flatnonzero(marked)
    return rows if len(rows) <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def _learn_sources(sources: Sources, rows: Rows) -> tuple[Sources, Factor, Booleans]:
    """Fit the scatter, detect faulty readings, and refit without them. Also return a mask of the clean readings."""
    readings, present, _ = sources.standardised(rows.values)
    sources = replace(sources, dof=_dof(readings, present))
    clean = np.abs(readings) < FAR_FROM_CENTRE

    # A one-factor model of the readings that are not far out is enough to detect the faulty ones.
    readings, present, _ = sources.standardised(np.where(clean, rows.values, np.nan))
    factor = one_factor(readings, present, rows.weights)
    sources = replace(sources, centre=sources.centre + sources.scale * factor.mean, scatter=factor.scatter)
    readings, present, absurd = sources.standardised(rows.values)
    found = sources.hypotheses(readings, present, np.zeros((len(sources.names), 0)))
    clean = ~absurd & (found.fault(softmax(found.log_weight, axis=1)) < SURE_FAULT)

    readings, present, _ = sources.standardised(np.where(clean, rows.values, np.nan))
    factor = one_factor(readings, present, rows.weights)
    mean, scatter = full_scatter(readings, present, rows.weights, factor)
    sources = replace(sources, centre=sources.centre + sources.scale * mean, scatter=scatter)
    rate = rows.weights @ ~clean / (rows.weights @ np.isfinite(rows.values) + 10)
    return replace(sources, fault_rate=np.minimum(rate, 0.5)), factor, clean


def _dof(readings: Floats, present: Booleans) -> float:
    """Choose the degrees of freedom from each row's median absolute reading, which is large only in real extremes.

    Equal values count once and the largest few are dropped, so that a missing-value code is not mistaken for a tail.
    """
    sizes = np.sort(np.where(present, np.abs(readings), np.inf), axis=1)
    middles = np.unique(sizes[np.arange(len(sizes)), (present.sum(axis=1) - 1) // 2])
    middles = middles[np.isfinite(middles)][:-_TRIMMED_VALUES]
    scales = np.geomspace(0.25, 2, 7)[:, None]
    distances = (middles[:: -1 - len(middles) // 2000] / scales) ** 2
    fits = [log_density(distances, 2 * np.log(scales), np.ones((1, 1)), dof, 1).sum(axis=1).max() for dof in DOFS]
    return DOFS[int(np.argmax(fits))]


def _consensus(sources: Sources, factor: Factor, reported: Integers, labelled: int) -> NumberModel:
    """Return the model that needs no labels: the common factor, in the units of the median source."""
    used = sources.used
    noise = np.maximum(factor.noise, LEAST_NOISE_SHARE * np.median(factor.noise[used]))
    loading = np.where(np.abs(factor.loading) > LEAST_NOISE, factor.loading, LEAST_NOISE)
    weights = used * loading / noise / (used @ (loading**2 / noise))
    shares = weights * loading
    typical = float(np.median((noise / (loading**2 + 1e-3))[used]))
    # An error common to all sources is not identifiable, so it is assumed to equal the median source's own error.
    variance = typical + float(weights**2 @ noise)
    return NumberModel(
        sources=sources,
        centre=float(np.quantile(sources.centre, 0.5, weights=shares, method="inverted_cdf")),
        scale=float(np.quantile(sources.scale * np.abs(loading), 0.5, weights=shares, method="inverted_cdf")),
        weights=weights,
        widths=np.array([variance / 2, variance / 2, 0, 1]),
        tails=4,
        noise=variance,
        rows=reported,
        labelled=labelled,
    )


def _folds(groups: Integers) -> Integers:
    """Split the groups into contiguous folds, since neighbouring rows often share a day or a person."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    return np.unique((middles * FOLDS).astype(int), return_inverse=True)[1][group]


def _learn_number(consensus: NumberModel, rows: Rows, clean: Booleans) -> NumberModel:
    """Fit the regression and its error to labelled rows. With very few labels, only shift the consensus."""
    sources = consensus.sources
    readings, present, _ = sources.standardised(rows.values)
    filled = Expected.of(readings, present & clean, rows.weights, sources.scatter).filled
    (centre,), (scale,) = centre_and_scale(rows.labels[:, None])
    if len(filled) < FEWEST_LABELS or (not scale and consensus.labelled < consensus.rows.max()):
        errors = (rows.labels - consensus.centre) / consensus.scale - filled @ consensus.weights
        extra_variance, offset = float(np.mean(errors**2)), float(np.median(errors))
        # The offset is shrunk towards 0 according to its standard error.
        offset *= offset**2 / (offset**2 + consensus.noise / len(errors))
        return replace(
            consensus,
            centre=consensus.centre + consensus.scale * offset,
            widths=consensus.widths + np.array([extra_variance, 0, extra_variance, 0]),
            noise=consensus.noise + extra_variance,
        )
    scale = scale or 1e-6 * (abs(centre) or 1)
    labels = (rows.labels - centre) / scale
    folds = _folds(rows.groups if np.ptp(rows.groups) else np.arange(len(labels)))
    regression = Regression(filled, rows.weights, folds, consensus.weights)
    bend = regression.bend(labels) if len(labels) >= TELLING_ROWS else 0.0
    labels = inverse_link(labels, bend)
    lines = regression.lines(labels)
    model = replace(
        consensus, centre=centre, scale=scale, bend=bend, intercept=lines[-1, 0], weights=lines[-1, 1:] * sources.used
    )

    # The error's variance is fitted to out-of-fold errors, on real rows and on copies with one simulated fault.
    at = _sample(np.ones(len(labels), dtype=bool), _ROWS_FOR_WIDTHS)
    failed = np.resize(np.random.default_rng(0).permutation(at), _ROWS_FOR_WIDTHS // 3)
    readings = np.vstack([readings[at], _with_a_fault(readings[failed], present[failed], np.argsort(sources.names))])
    weights = np.append(rows.weights[at], rows.weights[failed] * sources.allowance.sum() * len(at) / len(failed))
    at = np.append(at, failed)
    found = sources.hypotheses(readings, present[at], sources.scatter @ lines[::-1, 1:].T)
    held_out = found.forms.cross[np.arange(len(at)), :, len(lines) - 1 - folds[at]] + lines[folds[at], :1]
    errors = labels[at, None] - held_out
    model = _with_widths(model, found, errors, weights)

    # Labels from a narrow part of the range give too flat a line, which held-out rows from that part cannot reveal. So
    # the intervals are made to widen with the distance from the centre.
    explained = model.weights @ model.covariances + 1e-12
    spanned = np.var(filled @ model.weights) / explained + 1e-12
    extra_variance = (max(1 - 2 * spanned, 0) * model.noise / spanned) ** 2 / explained
    widths = model.widths + np.array([0, 0, extra_variance * (model.labelled < model.rows.max()), 0])

    # The summary describes working sources, so its noise comes from the real rows alone.
    real = slice(len(at) - len(failed))
    return replace(model, widths=widths, noise=_typical_variance(found.log_weight[real], errors[real]))


def _with_a_fault(readings: Floats, present: Booleans, by_name: Integers) -> Floats:
    """In each row with several readings, replace one by the same source's reading from a random row."""
    rng = np.random.default_rng(0)
    failing = np.where(
        present.sum(axis=1) > 1, by_name[(rng.random(present.shape) * present[:, by_name]).argmax(axis=1)], -1
    )
    changed = readings.copy()
    for source in by_name[np.isin(by_name, failing)]:
        changed[failing == source, source] = rng.choice(readings[present[:, source], source], np.sum(failing == source))
    return changed


def _with_widths(model: NumberModel, found: Hypotheses, errors: Floats, weights: Floats) -> NumberModel:
    """Fit the variance coefficients and degrees of freedom to the (rows, hypotheses) held-out `errors`."""
    chances = softmax(found.log_weight, axis=1)
    typical = _typical_variance(found.log_weight, errors)
    row, hypothesis = np.nonzero(chances > 1e-3)
    terms = variance_terms(found.forms, model.weights @ model.covariances, model.sources.dof)
    parts = np.stack(terms)[:, row, hypothesis]
    chances, errors = chances[row, hypothesis], errors[row, hypothesis]
    start = np.log([typical / 2, typical / 4, typical / 16, 1])

    def loss(logs: Floats, tails: int) -> tuple[float, Floats]:
        variance = np.exp(logs) @ parts
        t = errors / np.sqrt(variance)
        densities = chances * distribution(t, tails)[1] / np.sqrt(variance) + 1e-300
        totals = np.bincount(row, densities)
        slopes = densities * (weights / totals)[row] * ((tails + 1) * t**2 / (tails + t**2) - 1) / (2 * variance)
        strain = (logs - start) / WIDTH_SD
        value = float(strain @ strain / 2 - weights @ np.log(totals))
        return value, strain / WIDTH_SD - np.exp(logs) * (parts @ slopes)

    bounds = np.column_stack([start - 15, start + 15])
    fits = {t: minimize(loss, start, (t,), "L-BFGS-B", True, bounds=bounds, options={"ftol": 1e-5}) for t in TAILS}
    tails = min(fits, key=lambda tails: fits[tails].fun)
    caution = 1 + OPTIMISM_ROWS / model.labelled
    return replace(model, widths=caution * np.exp(fits[tails].x), tails=tails, noise=typical)


def _typical_variance(log_weight: Floats, errors: Floats) -> float:
    """Estimate the error's variance from the median absolute error of the rows, each averaged over its hypotheses."""
    row_errors = np.sum(softmax(log_weight, axis=1) * errors, axis=1)
    return float((1.48 * np.median(np.abs(row_errors))) ** 2 + 1e-12)
