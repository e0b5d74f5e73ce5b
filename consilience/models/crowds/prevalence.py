"""The class distribution, by prediction-powered inference (Angelopoulos, Duchi and Zrnic 2023, arXiv 2311.01453).

With f a prediction of the one-hot label y that is out of fold on the labelled rows, and one weight w for all classes:

    estimate = w * (mean of f over all rows) + (mean of y - w * f over the labelled rows)

It is unbiased however poor f is, provided that the labelled rows are a random sample.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array, hstack
from scipy.special import ndtri

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import Floats, Integers
from consilience.core.wording import show
from consilience.models.constants import AMPLE_ROWS
from consilience.models.crowds.consensus import is_voter
from consilience.models.crowds.correction import Cells, Labelled, cross_fit, teaching_rows
from consilience.models.crowds.panel import prevalence_of
from consilience.models.crowds.pool import SPARE_VOTE, Opinions, vote_shares
from consilience.models.crowds.source import Crowd
from consilience.models.data.inputs import all_readings
from consilience.models.data.labels import encode_labels, read_labels
from consilience.models.data.training import Training
from consilience.models.engines.choice import engine_of
from consilience.models.learning.selection import looks_chosen, traits
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import Likelihoods, States

NO_LABELS = (
    "The prevalence has no bounds, because no row has a label and the sources may share a bias. "
    "Label a random sample of the rows."
)
CHOSEN = (
    "The prevalence has no bounds, because the labelled rows differ from the others by more than a random sample "
    "would. Give only the labels of rows that were drawn at random."
)
COARSE = "The prevalence has no bounds, because some labels name a coarser class. Give each the finest level."
_SHOWN_CLASSES = 10


@dataclass(frozen=True)
class Prevalence:
    """An `estimate` of the class distribution, with its effective sample size `rows` or a `note` on why it has none."""

    estimate: Floats
    rows: Floats | None = None
    note: str = ""

    def quantile(self, level: Any) -> Floats:
        """Return the Wilson score bound below which each class's prevalence lies with the confidence `level`."""
        if self.rows is None:
            return np.full_like(self.estimate, np.nan)
        share, z = self.estimate, ndtri(level)
        half_width = z * np.sqrt(share * (1 - share) / self.rows + (z / self.rows) ** 2 / 4)
        return ((share + z**2 / self.rows / 2 + half_width) / (1 + z**2 / self.rows)).clip(0, 1)


def prevalence(
    model: FittedModel, state: TrainingState, batch: Batch, y: Any, sample_weight: Any, level: float
) -> xr.DataArray:
    """Return the DataArray of `Fusion.prevalence`."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level is {show(level)}. Give a probability between 0 and 1, such as 0.9.")
    classes = model.classes
    given = read_labels(y, batch)
    weights = read_weights(sample_weight, batch)
    coarse = pd.Series(given.values).isin(model.hierarchy.coarse_names if model.hierarchy else []).to_numpy()
    if coarse.any():
        labels = encode_labels(replace(given, values=np.where(coarse, None, given.values)), classes)
        found = Prevalence(_by_model(model, state, batch, labels, weights), note=COARSE)
    else:
        found = estimate_prevalence(model, state, batch, encode_labels(given, classes), weights)
    if found.note:
        batch.ledger.remarks.append(found.note)
    values = np.column_stack([found.quantile((1 - level) / 2), found.estimate, found.quantile((1 + level) / 2)])
    coordinates = {"label": classes, "bound": ["lower", "estimate", "upper"]}
    attributes = {"level": level, "note": found.note}
    return xr.DataArray(values, coordinates, ("label", "bound"), "prevalence", attributes)


def in_words(found: xr.DataArray) -> str:
    """Describe the result of `Fusion.prevalence` in two sentences."""
    shares, note = found.to_numpy(), found.attrs["note"]
    largest = np.sort(np.argsort(-shares[:, 1], kind="stable")[:_SHOWN_CLASSES])
    parts = [
        f"{show(label)} {estimate:.1%}" + ("" if note else f" ({lower:.1%} to {upper:.1%})")
        for label, (lower, estimate, upper) in zip(
            found["label"][largest].values.tolist(), shares[largest], strict=True
        )
    ]
    which = "each class" if len(largest) == len(shares) else f"the {len(largest)} commonest classes"
    basis = f"The {found.attrs['level']:.0%} intervals hold if the labelled rows were drawn at random."
    return f"The share of {which}: {', '.join(parts)}. {note or basis}"


def estimate_prevalence(
    model: FittedModel, state: TrainingState, batch: Batch, labels: Integers, weights: Floats
) -> Prevalence:
    """Estimate the class distribution of the rows of a `batch`. The label of an unlabelled row is -1."""
    if not weights.any():
        raise ValueError("There are no rows, so there is no prevalence to estimate.")
    classes = model.classes
    labelled = (labels >= 0) & (weights > 0)
    if not labelled.any():
        return Prevalence(_by_model(model, state, batch, labels, weights), note=NO_LABELS)
    truth = labels[labelled, None] == np.arange(len(classes))
    count = weights[labelled].sum()
    if not weights[~labelled].any():
        return Prevalence(weights[labelled] @ truth / count, np.full(len(classes), count))
    opinions, cells = _design(model, state, batch)
    rows = teaching_rows(labels, weights)
    # Stratified folds would leak the held-out labels into the correction.
    unstratified = Training(classes=classes, labels=0 * labels, weights=weights, class_shares=state.class_shares)
    folds = unstratified.fold_numbers(rows)
    found = cross_fit(Labelled(opinions.take(rows), cells.take(rows), labels[rows], weights[rows], folds))
    predicted = np.zeros_like(opinions.shares)
    for correction in found.by_fold.values():
        predicted += correction.probabilities(opinions, cells.parts(correction)) / len(found.by_fold)
    # Measurements cast no votes, so with only those the test for selection bias uses the predictions.
    shares = opinions.shares if np.ptp(opinions.shares) else predicted
    trained = sum(source.needs_labels for source in model.sources.values()) / len(model.sources)
    if looks_chosen(traits(shares, shares), labelled, weights, trained):
        return Prevalence(_by_model(model, state, batch, labels, weights), note=CHOSEN)
    predicted[rows] = found.held_out
    return _prediction_powered(truth, predicted[labelled], weights[labelled], weights @ predicted, weights.sum())


def _prediction_powered(truth: Floats, held_out: Floats, weights: Floats, total: Floats, rows: float) -> Prevalence:
    """Apply the module's formula. `total` sums the predictions of all `rows`; other arrays cover labelled ones."""
    count = weights.sum()

    def covariance(first: Floats, second: Floats) -> Floats:
        return weights @ ((first - weights @ first / count) * second) / max(count - 1, 1)

    # The weight is the least-squares slope, or 0 if there are too few labels to estimate it.
    slope = covariance(held_out, truth).sum() / max(covariance(held_out, held_out).sum(), 1e-12)
    weight = np.clip(slope, 0, 1) * (count >= AMPLE_ROWS)
    errors = truth - weight * held_out
    estimate = np.maximum(weight * total / rows + weights @ errors / count, 0)
    estimate /= estimate.sum()
    # Half a pseudo-row allows for errors that the labels happen not to show, which matters for a rare class.
    variance = (covariance(errors, errors) + 0.5 / count) * (1 / count - 1 / rows) + estimate * (1 - estimate) / rows
    return Prevalence(estimate, np.clip(estimate * (1 - estimate) / variance, count, rows))


def _by_model(model: FittedModel, state: TrainingState, batch: Batch, labels: Integers, weights: Floats) -> Floats:
    """Estimate the class distribution without bounds, by averaging the labels and the fused probabilities.

    The opinion pool is underconfident, which pulls that mean towards the uniform distribution. It is therefore
    corrected by its difference from the fitted prevalence on the training rows.
    """

    def mean(probability: Floats, labels: Integers, weights: Floats) -> Floats:
        truth = labels[:, None] == np.arange(probability.shape[1])
        return np.average(np.where(labels[:, None] >= 0, truth, probability), axis=0, weights=weights)

    engine = engine_of(model)
    estimate = mean(engine.probabilities(batch), labels, weights)
    if state.imputed is None:
        return estimate
    reports = state.held_out()
    fused = model.fused(Messages(model.parameters, reports), reports.present)
    shown = reports.labels if (labels >= 0).any() else np.full_like(reports.labels, -1)
    fitted = prevalence_of(state.rows.class_counts)
    estimate = np.maximum(estimate + fitted - mean(fused, shown, reports.weights), 0)
    return estimate / estimate.sum()


def _design(model: FittedModel, state: TrainingState, batch: Batch) -> tuple[Opinions, Cells]:
    """Return the plain vote shares, and the sources' reports as a design matrix.

    The fused probabilities cannot serve as predictions, since the fusion may have been trained on these very labels.
    """
    classes = len(model.classes)
    every_class = np.arange(classes)
    votes = np.zeros((batch.rows, classes))
    blocks: list[tuple[Any, Integers, Integers]] = []
    first = 0
    readings = all_readings(batch, list(model.sources))
    for at, (name, source) in enumerate(model.sources.items()):
        if isinstance(source, Crowd):
            answers = source.answers_in(readings[name])
            rater, answer = np.divmod(answers.cells, classes)
            votes += answers.votes
            blocks.append((answers.by_cell, first + rater, answer))
            first += answers.raters
            continue
        report = source.report_held_out(readings[name])
        if at in state.priors:
            states = States(report)
            named = (state.priors[at].votes[:, None] == every_class) * is_voter(state.priors[at]) * 1.0
            opinion, features = (
                states.likelihoods(table) * states.present[:, None]
                for table in (named, source.state_features(model.classes.tolist()))
            )
            # A confidence enters as an interaction with the answer beside it. Any other feature enters as it is.
            if source.graded_levels:
                blocks.append((csr_array(opinion * features), np.full(classes, first), every_class))
                first += 1
            else:
                blocks.append((csr_array(features), *np.full((2, features.shape[1]), [[first], [-1]])))
        else:
            report = Likelihoods(report).likelihoods(state.projections.get(at))
            opinion = vote_shares(np.nan_to_num(report) * state.class_shares, 0.0) * ~np.isnan(report[:, :1])
        votes += opinion
        blocks.append((csr_array(opinion), np.full(classes, first), every_class))
        first += 1
    values, owners, names = zip(*blocks, strict=True)
    cells = Cells(
        values=hstack(values, "csr"), source=np.concatenate(owners), named=np.concatenate(names), sources=first
    )
    shares = vote_shares(votes, SPARE_VOTE)
    return Opinions(shares, shares, shares), cells


def redrawn(draws: Floats, found: Prevalence, seed: int) -> Floats:
    """Adjust (..., classes) `draws` of the prevalence to the estimate `found`, and to its bounds if it has any."""
    flat = draws.reshape(-1, draws.shape[-1])
    if found.rows is None:
        flat = flat * (found.estimate + 1e-9) / np.median(flat, axis=0)
    else:
        levels = np.tile((np.arange(len(flat))[:, None] + 0.5) / len(flat), flat.shape[1])
        levels = np.random.default_rng(seed).permuted(levels, axis=0)
        # The commonest class takes the remainder, so that with two classes both keep their bounds.
        flat = found.quantile(levels)
        commonest = found.estimate.argmax()
        flat[:, commonest] = np.maximum(1 + flat[:, commonest] - flat.sum(axis=1), 0)
    return (flat / flat.sum(axis=1, keepdims=True)).reshape(draws.shape)
