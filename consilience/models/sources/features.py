"""A source that reports a vector, through a classifier of its own."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, vstack
from sklearn.base import clone, is_classifier

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import listing, show
from consilience.models.data.training import Training
from consilience.models.sources import estimators
from consilience.models.sources.base import Source
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.columns import class_named
from consilience.models.sources.ranges import Range

# So many training rows, those with the smallest hashes, are recognised if they come again.
REMEMBERED_ROWS = 10_000


class Features(Source):
    """A vector, or anything else from which a classifier learns the class.

    The fusion learns from reports made out of fold: each training row is scored by a copy of the classifier that has
    not seen it. New rows are scored by one more copy, fitted on all rows.

    A row of NaN is missing. In a row with only some NaN, the gaps get the training median, with a warning, unless the
    classifier takes NaN or holds an imputer. A vector of numbers far beyond their training ranges is unfamiliar, and
    counts as missing.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        It gets the columns as they came: with their names and types, as text, or sparse. It is cloned, and seeded by
        the fusion if it has no seed of its own. Without `predict_proba`, its `decision_function` is read as logits.
        A `FrozenEstimator` is used as it is, so give `fit` rows that it has not seen. By default, a
        `KernelDiscriminant`, which takes numbers.

    Attributes
    ----------
    estimator_ : the classifier fitted on all rows, or None if they held fewer than two classes.
    """

    needs_labels = True
    range_: Range | None = None
    _final: "Trained"
    _seen: Array

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    @property
    def estimator_(self) -> Any:
        return self._final.classifier

    @property
    def trained_(self) -> "Trained":
        return self._final

    @property
    def fields_(self) -> list[Any]:
        return list(self._fields or range(self._width))

    @property
    def reports_held_out(self) -> bool:
        return not estimators.is_frozen(self.estimator)

    def classes_named(self, readings: Readings, classes: Array) -> list[Any]:
        if not estimators.is_frozen(self.estimator):
            return []
        named, shown = [class_named(label, classes) for label in self.estimator.classes_.tolist()], classes.tolist()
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
        values, present = readings.values, readings.present()
        reports, trained = np.full((len(values), self._class_count), np.nan), present & training.labelled
        trained &= self.reports_held_out
        for seen, held_out in training.folds(trained):
            reports[held_out] = self._train(readings, training, seen, self.estimator_).ratios(values[held_out])
        if (rest := present & ~trained).any():
            reports[rest] = self._final.ratios(values[rest])
        self._seen, first = (
            part[:REMEMBERED_ROWS] for part in np.unique(readings.hashes()[trained], return_index=True)
        )
        self._seen_reports = reports[trained][first]
        return reports

    def report_held_out(self, readings: Readings) -> Floats:
        """A row that the classifier was trained on gets the report that it had out of fold."""
        reports, present = self.report(readings), readings.present()
        if len(self._seen) and present.any():
            hashes = self._read(readings, self._final.form).hashes()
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
        reports, present = np.full((len(readings.values), self._class_count), np.nan), readings.present()
        if present.any() and self.estimator_ is not None:
            values = self._read(readings, self._final.form).values
            if self.range_ is not None:
                present &= ~readings.set_aside(self.range_.unfamiliar(values))
            if present.any():
                reports[present] = self._final.ratios(values[present])
        return reports

    def extended(self, readings: Readings) -> Self:
        extended = copy(self)
        if self.range_ is not None and readings.present().any():
            extended.range_ = self.range_.extended(self._read(readings, self._final.form).values)
        return extended

    def _fit(self, readings: Readings, training: Training) -> Readings:
        template = KernelDiscriminant() if self.estimator is None else self.estimator
        if isinstance(template, type) or not hasattr(template, "__sklearn_tags__") or not is_classifier(template):
            readings.refuse(f"has the estimator {template!r}. Give a classifier, such as RandomForestClassifier().")
        self._template, self._takes_gaps = estimators.prepared(template, training.seed), estimators.takes_gaps(template)
        self._fields, self._class_count = readings.fields, len(training.classes)
        self._form = None if self.estimator is None else Form.of(readings)
        self._width = _cells(readings, self._form).shape[1]
        readings, self._seen = self._read(readings, self._form), np.empty(0, np.uint64)
        taught = readings.present() & training.labelled
        self.range_ = Range.of(readings.values[taught]) if readings.values.dtype == np.float64 else None
        self._final = self._train(readings, training, np.flatnonzero(taught))
        return readings

    def _read(self, readings: Readings, form: "Form | None") -> Readings:
        """Return the readings as (rows, fields), in the order that the fields had in fit."""
        values = _cells(readings, form)
        if readings.fields is not None and self._fields is not None:
            given, expected = [list(map(str, fields)) for fields in (readings.fields, self._fields)]
            if differing := [field for field in [*given, *expected] if (field in given) != (field in expected)]:
                readings.refuse(f"differs from fit in the columns {listing(differing)}. Give the same columns.")
            values = values if given == expected else values[:, [given.index(field) for field in expected]]
        if values.shape[1] != self._width:
            readings.refuse(f"has {values.shape[1]} columns, but had {self._width} in fit. Give the same columns.")
        readings = replace(readings, values=values, fields=self._fields)
        if values.dtype == np.float64:
            readings.reject(np.isinf(values), "A feature must be finite. Write NaN if it is missing.")
            if not self._takes_gaps:
                problem = "lacks some features in {rows}. Each gap was filled with that feature's training median."
                readings.note(readings.incomplete(), problem)
        return readings

    def _train(self, readings: Readings, training: Training, rows: Integers, final: Any = None) -> "Trained":
        """Fit a classifier on some rows. For a fold, the `final` one is that whose reports it stands in for."""
        values, labels, weights = readings.values[rows], training.labels[rows], training.weights[rows]
        weights = weights if training.weighted else np.ones(len(rows))
        frozen, fills = not self.reports_held_out, values.dtype == np.float64 and not self._takes_gaps
        counts = training.class_shares if frozen else np.bincount(labels, weights, self._class_count).astype(float)
        if np.count_nonzero(counts) < 2 or not len(rows):
            return Trained(None, None, training.classes, counts, self._form)
        medians = pd.DataFrame(values).median().fillna(0).to_numpy() if fills else None
        trained, options = (
            Trained(clone(self._template), medians, training.classes, counts, self._form),
            dict[str, Any](),
        )
        if training.weighted and not frozen:
            if (argument := estimators.weight_argument(trained.classifier)) is None:
                kind = type(estimators.last_step(trained.classifier)).__name__
                readings.refuse(f"has a {kind}, which takes no sample_weight. Use another, or no weights.")
            options = {argument: weights}
        if self.estimator is None and training.groups is not None:
            # A fold has fewer groups to calibrate on. Left to itself, it could be far more or less sure than the final
            # classifier, whose reports would then be sharpened or softened by the wrong amount.
            options |= {"groups": training.groups[rows]} if final is None else {"blend": final.blend_}
        try:
            trained.classifier.fit(trained.given(values), training.classes[labels], **options)
        except ValueError as error:
            raise ValueError(f"The classifier of source {show(readings.name)} could not be fitted: {error}") from error
        return trained


@dataclass(frozen=True, kw_only=True)
class Form:
    """How the columns came to `fit`, which is how a user's estimator gets them.

    `types` has "number", "text" or the list of its categories for each column. `example` is one row of text and
    categories, with 1 for each number. `sparse` is the width of a sparse matrix, or 0.
    """

    fields: tuple[Any, ...] | None
    types: tuple[Any, ...]
    example: tuple[Any, ...]
    sparse: int

    @classmethod
    def of(cls, readings: Readings) -> Self:
        present = readings.present()
        if readings.is_sparse():
            return cls(fields=None, types=("text",), example=(), sparse=readings.values[present][0].shape[1])
        frame = pd.DataFrame(readings.values[present]).infer_objects()
        declared = (readings.dtypes() if readings.dtypes else []) or frame.dtypes
        types = tuple(
            dtype.categories.tolist()
            if isinstance(dtype, pd.CategoricalDtype)
            else "number"
            if dtype.kind in "fiub"
            else "text"
            for dtype in declared
        )
        example = [1.0 if kind == "number" else next(iter(frame[at].dropna()), None) for at, kind in enumerate(types)]
        return cls(fields=readings.fields, types=types, example=tuple(example), sparse=0)

    @property
    def is_numbers(self) -> bool:
        return all(kind == "number" for kind in self.types)

    def given(self, values: Array) -> Any:
        if self.sparse:
            return vstack(values[:, 0], "csr") if values.dtype == object else csr_matrix(values)
        if self.fields is None:
            return values[:, 0] if self.types == ("text",) else values
        frame = pd.DataFrame(np.where(pd.isna(values), np.nan, values), columns=list(self.fields))
        kinds = zip(self.fields, self.types, strict=True)
        return frame if self.is_numbers else frame.astype({f: _dtype(kind) for f, kind in kinds if kind != "text"})


@dataclass(frozen=True)
class Trained:
    """A fitted classifier, with the weight of each class in the rows that it saw. With no `form`, it takes floats."""

    classifier: Any
    medians: Floats | None
    classes: Array
    counts: Floats
    form: Form | None = None

    def given(self, values: Array) -> Any:
        values = values if self.medians is None else np.where(np.isnan(values), self.medians, values)
        return values if self.form is None else self.form.given(values)

    def ratios(self, values: Array) -> Floats:
        """Divide the probabilities by the training shares. A class that was never seen gets the neutral ratio 1."""
        ratios = np.ones((len(values), len(self.classes)))
        if self.classifier is not None:
            named = [class_named(label, self.classes) for label in np.asarray(self.classifier.classes_).tolist()]
            known = pd.Index(self.classes).get_indexer(named)
            probabilities = estimators.probabilities(self.classifier, self.given(values))
            ratios[:, known] = probabilities * (self.counts[known].sum() / self.counts[known])
        return ratios

    def probe(self) -> Floats:
        """Score a few made-up rows, by which to tell that the classifier still works as it did."""
        form = self.form
        if form is not None and not form.is_numbers and not form.sparse:
            return self.ratios(np.array([form.example], dtype=object))
        width = self.classifier.n_features_in_ if form is None else form.sparse or len(form.types)
        centre = np.full(width, float(form is not None)) if self.medians is None else self.medians
        return self.ratios(centre * (1 + np.sin(np.arange(8)[:, None] * (1 + np.arange(width))) / 2))


def _dtype(kind: Any) -> Any:
    return float if kind == "number" else pd.CategoricalDtype(kind)


def _cells(readings: Readings, form: Form | None) -> Array:
    """Return (rows, fields) floats or, if the estimator takes other things too, objects."""
    if form is not None and not form.is_numbers:
        return readings.values.astype(object).reshape(len(readings.values), -1)
    if not readings.is_sparse():
        return readings.numbers()
    present: Booleans = readings.present()
    dense = np.full((len(present), readings.values[present][0].shape[1]), np.nan)
    dense[present] = vstack(readings.values[present]).toarray()
    return dense
