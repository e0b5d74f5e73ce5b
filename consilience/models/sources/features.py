"""A source that reports a vector, through a classifier of its own."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import listing, show
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.classifier import KernelDiscriminant

# So many training rows, those with the smallest hashes, are recognised if they come again.
REMEMBERED_ROWS = 10_000


class Features(Source):
    """A vector of numbers, from which a classifier learns the class.

    The fusion learns from reports made out of fold: each training row is scored by a copy of the classifier that has
    not seen it. New rows are scored by one more copy, fitted on all rows.

    A row of NaN is missing. In a row with only some NaN, the gaps get the training median, with a warning, unless the
    classifier takes NaN itself.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        It is cloned, and seeded by the fusion if it has no seed of its own. Without `predict_proba`, its
        `decision_function` is read as logits. By default, a `KernelDiscriminant`.

    Attributes
    ----------
    estimator_ : the classifier fitted on all rows, or None if they held fewer than two classes.
    """

    needs_labels = True
    _final: "Trained"
    _seen: Array

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    @property
    def estimator_(self) -> Any:
        return self._final.classifier

    def fit(self, readings: Readings, training: Training) -> Self:
        self._fit(readings, training)
        return self

    def fit_report(self, readings: Readings, training: Training) -> Floats:
        values, present = self._fit(readings, training)
        reports = np.full((len(values), self._class_count), np.nan)
        for seen, held_out in training.folds(present & training.labelled):
            reports[held_out] = self._train(values, training, seen, readings).ratios(values[held_out])
        if (unlabelled := present & ~training.labelled).any():
            reports[unlabelled] = self._final.ratios(values[unlabelled])
        trained = present & training.labelled
        self._seen, first = (part[:REMEMBERED_ROWS] for part in np.unique(_hashes(values[trained]), return_index=True))
        self._seen_reports = reports[trained][first]
        return reports

    def report_held_out(self, readings: Readings) -> Floats:
        """A row that the classifier was trained on gets the report that it had out of fold."""
        reports, present = self.report(readings), readings.present()
        if len(self._seen) and present.any():
            hashes = _hashes(self._read(readings))
            at = np.minimum(np.searchsorted(self._seen, hashes), len(self._seen) - 1)
            seen = self._seen[at] == hashes
            reports[seen] = self._seen_reports[at[seen]]
            if seen.any() and len(self._seen) == REMEMBERED_ROWS:
                # Training rows are among these, and any row beyond the remembered hashes may be one too.
                unsure = present & (hashes > self._seen[-1])
                readings.note(unsure, "counts as missing in {rows}, which its classifier may have been trained on.")
                reports[unsure] = np.nan
        return reports

    def report(self, readings: Readings) -> Floats:
        reports = np.full((len(readings.values), self._class_count), np.nan)
        present = readings.present()
        if present.any() and self.estimator_ is not None:
            reports[present] = self._final.ratios(self._read(readings)[present])
        return reports

    def _fit(self, readings: Readings, training: Training) -> tuple[Floats, Array]:
        template = KernelDiscriminant() if self.estimator is None else self.estimator
        if isinstance(template, type) or not hasattr(template, "__sklearn_tags__") or not is_classifier(template):
            readings.refuse(f"has the estimator {template!r}. Give a classifier, such as RandomForestClassifier().")
        unseeded = [k for k, v in template.get_params().items() if k.endswith("random_state") and v is None]
        self._template = clone(template).set_params(**dict.fromkeys(unseeded, training.seed))
        self._takes_gaps = get_tags(template).input_tags.allow_nan
        self._fields, self._class_count = readings.fields, len(training.classes)
        self._width = readings.numbers().shape[1]
        values, present = self._read(readings), readings.present()
        self._seen = np.empty(0, np.uint64)
        self._final = self._train(values, training, np.flatnonzero(present & training.labelled), readings)
        return values, present

    def _read(self, readings: Readings) -> Floats:
        """Return the features in the order that they had in fit."""
        values = readings.numbers()
        readings.reject(np.isinf(values), "A feature must be finite. Write NaN if it is missing.")
        if not self._takes_gaps:
            problem = "lacks some features in {rows}. Each gap was filled with that feature's training median."
            readings.note(readings.incomplete(), problem)
        if readings.fields is not None and self._fields is not None:
            given, expected = [list(map(str, fields)) for fields in (readings.fields, self._fields)]
            if differing := [field for field in [*given, *expected] if (field in given) != (field in expected)]:
                readings.refuse(f"differs from fit in the columns {listing(differing)}. Give the same columns.")
            values = values if given == expected else values[:, [given.index(field) for field in expected]]
        if values.shape[1] != self._width:
            readings.refuse(f"has {values.shape[1]} columns, but had {self._width} in fit. Give the same columns.")
        return values

    def _train(self, values: Floats, training: Training, rows: Integers, readings: Readings) -> "Trained":
        counts = np.bincount(training.labels[rows], minlength=self._class_count).astype(float)
        if np.count_nonzero(counts) < 2:
            return Trained(None, None, training.classes, counts)
        medians = None if self._takes_gaps else pd.DataFrame(values[rows]).median().fillna(0).to_numpy()
        classifier, weights, options = clone(self._template), training.weights[rows], {}
        if np.ptp(training.weights) > 0:
            name, last = classifier.steps[-1] if hasattr(classifier, "steps") else (None, classifier)
            if not has_fit_parameter(last, "sample_weight"):
                readings.refuse(
                    f"has a {type(last).__name__}, which takes no sample_weight. Use another, or no weights."
                )
            options = {"sample_weight" if name is None else f"{name}__sample_weight": weights}
            counts = np.bincount(training.labels[rows], weights, self._class_count)
        try:
            classifier.fit(_filled(values[rows], medians), training.classes[training.labels[rows]], **options)
        except ValueError as error:
            raise ValueError(f"The classifier of source {show(readings.name)} could not be fitted: {error}") from error
        return Trained(classifier, medians, training.classes, counts)


@dataclass(frozen=True)
class Trained:
    """A fitted classifier, with the weight of each class among the rows that it saw."""

    classifier: Any
    medians: Floats | None
    classes: Array
    counts: Floats

    def ratios(self, values: Floats) -> Floats:
        """Divide the probabilities by the training mix. A class that was never seen gets the neutral ratio 1."""
        ratios = np.ones((len(values), len(self.classes)))
        if self.classifier is not None:
            known = pd.Index(self.classes).get_indexer(self.classifier.classes_)
            probabilities = _probabilities(self.classifier, _filled(values, self.medians))
            ratios[:, known] = probabilities * (self.counts.sum() / self.counts[known])
        return ratios


def _hashes(values: Floats) -> Array:
    return pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy()


def _filled(values: Floats, medians: Floats | None) -> Floats:
    return values if medians is None else np.where(np.isnan(values), medians, values)


def _probabilities(classifier: Any, values: Floats) -> Floats:
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(values)
    if hasattr(classifier, "decision_function"):
        logits = classifier.decision_function(values)
        return softmax(np.column_stack([-logits / 2, logits / 2]) if logits.ndim == 1 else logits, axis=1)
    return (classifier.predict(values)[:, None] == classifier.classes_).astype(float)
