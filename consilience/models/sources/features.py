"""A source that reports a vector, through a classifier of its own."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from scipy.sparse import vstack
from sklearn.base import BaseEstimator, clone, is_classifier

from consilience.core.arrays import like
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored_estimator
from consilience.core.wording import listing, show
from consilience.models.data.training import Training
from consilience.models.sources import estimators
from consilience.models.sources.base import Source
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.columns import class_named
from consilience.models.sources.ranges import Range
from consilience.models.sources.trained import Form, Trained

# The out-of-fold reports of this many training rows, those with the smallest hashes, are stored for reuse.
REMEMBERED_ROWS = 10_000


@stored_estimator(
    width="_width: fields",
    trained="_final",
    range="range_",
    takes_gaps="_takes_gaps",
    fields="_fields: fields",
    class_count="_class_count: classes",
    hashes="_seen: remembered",
    held_out="_seen_reports: remembered classes",
)
class Features(Source):
    """A vector, or any other input from which a classifier can learn the class.

    The source's reliability is learned out of fold: each training row is scored by a copy of the classifier that was
    not trained on it. New rows are scored by a final copy that is fitted on all rows.

    A row of NaN is missing. If only some features are NaN, they are filled with their training medians, with a warning,
    unless the classifier accepts NaN or holds an imputer. A vector of numbers far outside the training ranges is
    flagged `unfamiliar`, and counts as missing.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        It gets the columns as they were given: with their names and types, as text, or sparse. It is cloned, and seeded
        by the fusion if it has no seed. Without `predict_proba`, its `decision_function` is read as logits. A
        `FrozenEstimator` is not refitted, so give `fit` rows that it was not trained on. The default takes numbers, and
        combines linear discriminant analysis with kernel ridge regression.

    Attributes
    ----------
    estimator_ : classifier or None
        The classifier fitted on all rows, or None if they held fewer than two classes.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from consilience import BayesFusion
    >>> X = {"size": [[2, 2], [2, 3], [3, 2], [3, 3], [8, 8], [8, 9], [9, 8], [9, 9]]}
    >>> fusion = BayesFusion.naive({"size": Features(LogisticRegression())}).fit(X, ["plum"] * 4 + ["melon"] * 4)
    >>> fusion.predict({"size": [[3, 4], [7, 9]]}).tolist()
    ['plum', 'melon']
    """

    needs_labels = numeric = True
    range_: Range | None = None
    _final: Trained
    _seen: Array

    def __init__(self, estimator: BaseEstimator | None = None) -> None:
        self.estimator: Any = estimator

    @property
    def estimator_(self) -> Any:
        return self._final.classifier

    @property
    def reports_held_out(self) -> bool:
        return not estimators.is_frozen(self.estimator)

    def classes_named(self, readings: Readings, classes: Array) -> list[Any]:
        if not estimators.is_frozen(self.estimator):
            return []
        named = [class_named(label, classes) for label in self.estimator.classes_.tolist()]
        shown = classes.tolist()
        foreign = [label for label in named if label not in shown]
        if foreign and not set(shown) <= set(named):
            readings.refuse(
                f"has a model of the classes {listing(named)}, but the labels are {listing(shown)}. Spell them alike."
            )
        return foreign

    def fit(self, readings: Readings, training: Training) -> Self:
        self._fit(readings, training)
        return self

    def fit_report(self, readings: Readings, training: Training) -> Floats:
        readings = self._fit(readings, training)
        values = readings.values
        present = readings.present()
        reports = np.full((len(values), self._class_count), np.nan)
        trained = present & training.labelled
        trained &= self.reports_held_out
        for seen, held_out in training.folds(trained):
            reports[held_out] = self._train(readings, training, seen, self.estimator_).ratios(values[held_out])
        if (rest := present & ~trained).any():
            reports[rest] = self._final.ratios(values[rest])
        hashes, first = np.unique(readings.hashes()[trained], return_index=True)
        self._seen = hashes[:REMEMBERED_ROWS]
        self._seen_reports = reports[trained][first[:REMEMBERED_ROWS]]
        return reports

    def report_held_out(self, readings: Readings) -> Floats:
        # A row that the classifier was trained on gets its stored out-of-fold report.
        reports = self.report(readings)
        present = readings.present()
        if len(self._seen) and present.any():
            hashes = self._read(readings, self._final.form).hashes()
            at = np.minimum(np.searchsorted(self._seen, hashes), len(self._seen) - 1)
            seen = self._seen[at] == hashes
            reports[seen] = self._seen_reports[at[seen]]
            if seen.any() and len(self._seen) == REMEMBERED_ROWS:
                # These rows include training rows, and a row whose hash is past the stored ones could be one too.
                maybe_seen = present & (hashes > self._seen[-1])
                readings.note(maybe_seen, "counts as missing in {rows}, which its classifier may have been trained on.")
                reports[maybe_seen] = np.nan
        return reports

    def report(self, readings: Readings) -> Floats:
        present = readings.present()
        if np.count_nonzero(present) and self.estimator_ is not None:
            values = self._read(readings, self._final.form).values
            if self.range_ is not None:
                present &= ~readings.set_aside(self.range_.unfamiliar(values))
            if np.count_nonzero(present) == len(present):
                return self._final.ratios(values)
        reports = np.full((len(present), self._class_count), np.nan)
        if present.any() and self.estimator_ is not None:
            reports[present] = self._final.ratios(values[present])
        return reports

    def report_array(self, values: Any) -> Any:
        xp = array_namespace(values)
        if self.estimator_ is None:
            return values[:, :1] * like(values, np.full(self._class_count, np.nan))
        usable = xp.any(~xp.isnan(values), axis=1) & ~xp.any(xp.isinf(values), axis=1)
        if self.range_ is not None:
            usable = usable & ~self.range_.unfamiliar(values)
        return xp.where(usable[:, None], self._final.ratios(values), xp.nan)

    def numbers(self, readings: Readings) -> Floats | None:
        # Columns that go to the user's own classifier are kept out of the covariance term.
        if self.estimator is not None:
            return None
        if not readings.present().any():
            return np.full((len(readings.values), self._width), np.nan)
        # `report` has already given any warnings about these rows.
        return self._read(replace(readings, ledger=replace(readings.ledger, quiet=True)), None).values

    def reference_report(self, readings: Readings) -> Floats:
        # The check takes the classifier's probabilities as given.
        final = self._final
        missing = np.full(self._class_count, np.nan)
        if self.estimator_ is None or not readings.present()[0]:
            return missing
        values = self._read(readings, final.form).values
        if self.range_ is not None and self.range_.unfamiliar(values):
            return missing
        ratios = np.ones(self._class_count)
        for label, chance in zip(
            final.known, estimators.probabilities(self.estimator_, final.given(values))[0], strict=True
        ):
            ratios[label] = chance / (final.counts[label] / final.counts[final.known].sum())
        return ratios

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        example = [0] * self._width if self._final.medians is None else self._final.medians.tolist()
        return {"fields": list(self._fields or range(self._width)), "example": example}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        return example if self.estimator_ is None else self.estimator_.synthetic_rows(len(example), rng)

    def example_values(self, field: Any) -> Sequence[Any]:
        if (form := self._final.form) is None:
            return [0.0]
        return [dict(zip(map(str, form.fields or [None]), form.example, strict=False)).get(str(field), "")]

    def obstacle(self, use: Literal["export", "time"]) -> str | None:
        if use == "export" and self.estimator is not None and type(self.estimator) is not KernelDiscriminant:
            return (
                f"run by a {type(self.estimator).__name__}. Export that yourself, and declare its output as Scores()."
            )
        return super().obstacle(use)

    def without_small_classes(self) -> Self:
        """Return a copy for export, whose default classifier omits the classes with too few rows to be published."""
        kept = copy(self)
        kept._final = replace(self._final, classifier=self.estimator_.without_small_classes())
        return kept

    def extended(self, readings: Readings) -> Self:
        extended = copy(self)
        if self.range_ is not None and readings.present().any():
            extended.range_ = self.range_.extended(self._read(readings, self._final.form).values)
        return extended

    def _fit(self, readings: Readings, training: Training) -> Readings:
        template = KernelDiscriminant() if self.estimator is None else self.estimator
        if isinstance(template, type) or not hasattr(template, "__sklearn_tags__") or not is_classifier(template):
            readings.refuse(f"has the estimator {template!r}. Give a classifier, such as RandomForestClassifier().")
        self._template = estimators.prepared(template, training.seed)
        self._takes_gaps = estimators.accepts_nan(template)
        self._fields = readings.fields
        self._class_count = len(training.classes)
        self._form = None if self.estimator is None else Form.of(readings)
        self._width = _cells(readings, self._form).shape[1]
        readings = self._read(readings, self._form)
        self._seen = np.empty(0, np.uint64)
        usable = readings.present() & training.labelled
        self.range_ = Range.of(readings.values[usable]) if readings.values.dtype == np.float64 else None
        self._final = self._train(readings, training, np.flatnonzero(usable))
        return readings

    def _read(self, readings: Readings, form: Form | None) -> Readings:
        """Return the readings as (rows, fields), in the order that the fields had in fit."""
        values = _cells(readings, form)
        if readings.fields is not None and self._fields not in (None, readings.fields):
            given, expected = [list(map(str, fields)) for fields in (readings.fields, self._fields)]
            if differing := [field for field in [*given, *expected] if (field in given) != (field in expected)]:
                readings.refuse(f"differs from fit in the columns {listing(differing)}. Give the same columns.")
            values = values if given == expected else values[:, [given.index(field) for field in expected]]
        if values.shape[1] != self._width:
            readings.refuse(f"has {values.shape[1]} columns, but had {self._width} in fit. Give the same columns.")
        readings = replace(readings, values=values, fields=self._fields)
        if values.dtype == np.float64 and not np.isfinite(values).all():
            readings.reject(np.isinf(values), "A feature must be finite. Write NaN if it is missing.")
            if not self._takes_gaps:
                problem = "lacks some features in {rows}. They were filled with their training medians."
                readings.note(readings.incomplete(), problem)
        return readings

    def _train(self, readings: Readings, training: Training, rows: Integers, final: Any = None) -> Trained:
        """Fit a classifier on some rows. When fitting a fold, `final` is the classifier fitted on all rows."""
        values, labels, weights = readings.values[rows], training.labels[rows], training.weights[rows]
        weights = weights if training.weighted else np.ones(len(rows))
        frozen = not self.reports_held_out
        fills = values.dtype == np.float64 and not self._takes_gaps
        counts = training.class_shares if frozen else np.bincount(labels, weights, self._class_count).astype(float)
        if np.count_nonzero(counts) < 2 or not len(rows):
            return Trained(None, None, training.classes, counts, self._form)
        medians = pd.DataFrame(values).median().fillna(0).to_numpy() if fills else None
        trained = Trained(clone(self._template), medians, training.classes, counts, self._form)
        options: dict[str, Any] = {}
        if training.weighted and not frozen:
            if (argument := estimators.weight_argument(trained.classifier)) is None:
                kind = type(estimators.last_step(trained.classifier)).__name__
                readings.refuse(f"has a {kind}, which takes no sample_weight. Use another, or no weights.")
            options = {argument: weights}
        if self.estimator is None and training.groups is not None:
            # A fold reuses the final classifier's calibration. With fewer groups its own could be very different, and
            # the fusion would then learn the wrong temperature for the final classifier's reports.
            options |= {"groups": training.groups[rows]} if final is None else {"blend": final.blend_}
        try:
            trained.classifier.fit(trained.given(values), training.classes[labels], **options)
        except ValueError as error:
            raise ValueError(f"The classifier of source {show(readings.name)} could not be fitted: {error}") from error
        return trained


def _cells(readings: Readings, form: Form | None) -> Array:
    """Return the readings as (rows, fields) floats, or as objects if the estimator was fitted on other types."""
    if form is not None and not form.is_numbers:
        return readings.values.astype(object).reshape(len(readings.values), -1)
    if not readings.is_sparse():
        return readings.numbers()
    present: Booleans = readings.present()
    dense = np.full((len(present), readings.values[present][0].shape[1]), np.nan)
    dense[present] = vstack(readings.values[present]).toarray()
    return dense
