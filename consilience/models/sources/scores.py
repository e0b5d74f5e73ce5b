"""A source that reports a score for each class."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from array_api_compat import array_namespace
from scipy.special import expit, softmax

from consilience.core.aliases import ClassPrior
from consilience.core.arrays import like
from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import are_positions, stored_estimator
from consilience.core.states import state_array
from consilience.core.wording import listing, require_known, show
from consilience.models.data.settings import read_shares
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.columns import (
    class_named,
    class_positions,
    column_of_each,
    for_all_classes,
    named_classes,
)

# Probabilities computed in single precision may pass 1 by this much.
_MAX_PROBABILITY = 1 + 1e-6


@stored_estimator(
    lambda source: "prior_" not in vars(source) or are_positions(source._known, len(source._names)),
    shares="prior_: scored",
    classes="_classes: classes",
    scored="_known: scored",
    detected="_positive",
    hierarchy="hierarchy_",
)
class Scores(Source):
    """Class scores from a model trained elsewhere. Give `fit` scores on rows that the model was not trained on.

    Columns are matched to classes by name, and a plain array is in the order of `classes_`. The source gives no
    evidence about a class that has no column. In a hierarchy, a column may name a coarser class. A row of NaN is
    missing. A row with only some NaN is missing too, with a warning.

    Parameters
    ----------
    kind : {"probability", "logit", "likelihood"}, default "probability"
        Probabilities are scaled to sum to 1, and logits go through a softmax. Both are posteriors, so they are divided
        by `prior`. Likelihoods are used as they are.
    positive : class label, optional
        Makes the source a detector of this class, with one number per row: the class's probability, its log odds, or
        its likelihood ratio against the other classes.
    prior : "uniform", mapping or array of shape (classes,), optional
        The class distribution that the model was trained on. By default, that of the rows given to `fit`.

    Attributes
    ----------
    prior_ : ndarray
        The class distribution by which the scores are divided.

    Examples
    --------
    Naive Bayes multiplies the odds of two detectors: 4 to 1 and 1 to 3 give 4 to 3.

    >>> from consilience import BayesFusion
    >>> sources = {"smoke": Scores(positive="fire"), "heat": Scores(positive="fire")}
    >>> fusion = BayesFusion.naive(sources).fit({"smoke": [0.9, 0.1], "heat": [0.7, 0.2]}, ["fire", "safe"])
    >>> fusion.predict_proba({"smoke": [0.8], "heat": [0.25]}).round(3)
    array([[0.571, 0.429]])
    """

    threadsafe = numeric = True

    def __init__(
        self,
        kind: Literal["probability", "logit", "likelihood"] = "probability",
        *,
        positive: Hashable | None = None,
        prior: "ClassPrior | None" = None,
    ) -> None:
        self.kind = kind
        self.positive = positive
        self.prior = prior

    def classes_named(self, readings: Readings, classes: Array) -> list[Any]:
        named = None if self.positive is not None else named_classes(readings, classes)
        if named is None:
            return []
        known = set(classes.tolist())
        foreign = [label for label in named if label not in known]
        mistyped = classes.dtype.kind in "fiub" and len(known) and any(isinstance(label, str) for label in foreign)
        if foreign and (mistyped or not known.issubset(named)):
            readings.refuse(
                f"has scores for {listing(foreign)}, which no label shows; the labels are {listing(classes)}. "
                "Spell the columns as the labels are spelt."
            )
        return foreign

    def fit(self, readings: Readings, training: Training) -> Self:
        if self.kind not in ("probability", "logit", "likelihood"):
            readings.refuse(f"has kind={self.kind!r}. Give 'probability', 'logit' or 'likelihood'.")
        self.__dict__.pop("_column_of_each", None)
        self._classes, self.hierarchy_ = training.classes, training.hierarchy
        names = self._names
        where = f"Source {show(readings.name)}"
        self._known: Integers = np.arange(len(self._classes))
        if self.positive is not None:
            positive = class_named(self.positive, names)
            require_known([positive], names.tolist(), noun="class", where=f"{where}, in positive=,")
            self._positive = names.tolist().index(positive)
        elif readings.present().any():
            self._known = np.sort(class_positions(readings, names, self._known))
        if self._scored.max() < len(self._classes):
            self.hierarchy_ = None
        if self.prior is not None:
            shares = read_shares(self.prior, list(names[self._known]), f"{where}'s prior")
        elif self.positive is not None:
            shares = training.class_shares
        else:
            scored = len(self._known)
            shares = np.bincount(self._column_of_each, training.class_shares, scored)[:scored].astype(float)
        if not shares.all():
            readings.refuse(
                "has a prior with a share of 0, or a column for a coarse class all of whose classes have their own. "
                "Give each class that it was trained on a positive share."
            )
        self.prior_ = shares / shares.sum()
        return self

    def class_groups(self) -> Integers | None:
        return None if self.hierarchy_ is None else self._column_of_each

    @property
    def _names(self) -> Array:
        """The classes, followed by any coarser classes of the hierarchy."""
        return (
            self._classes if self.hierarchy_ is None else state_array([*self._classes, *self.hierarchy_.coarse_names])
        )

    @property
    def _scored(self) -> Integers:
        """The position in `_names` of the class that each column scores."""
        return self._known if self.positive is None else np.array([self._positive])

    @cached_property
    def _column_of_each(self) -> Integers:
        if self.hierarchy_ is None:
            return column_of_each(self._scored, len(self._classes))
        return self.hierarchy_.finest_cover(self._names[self._scored].tolist())

    def report(self, readings: Readings) -> Floats:
        values = readings.numbers()
        if values.shape[1] == 1 and np.isnan(values).all():
            return np.full((len(values), len(self._classes)), np.nan)
        reports = self.report_array(values[:, self._columns(readings, values.shape[1])])
        if np.isnan(reports[:, 0]).any():
            self._check(readings, values)
        return reports

    def report_array(self, values: Any) -> Any:
        xp = array_namespace(values)
        scores = xp.where(self._in_range(values), values, xp.nan)
        prior = self.prior_
        if self.positive is not None:
            # A detector scores two classes: its own, and the rest.
            rest = xp.where(scores < 1, 1 - scores, 0.0) if self.kind == "probability" else xp.zeros_like(scores)
            scores = xp.concat([scores, rest + float(self.kind == "likelihood")], axis=1)
            prior = np.bincount(self._column_of_each, prior)
        if self.kind == "logit":
            peak = xp.max(scores, axis=1, keepdims=True)
            scores = xp.exp(scores - xp.where(peak > -xp.inf, peak, 0.0))
        totals = scores @ like(values, np.ones(len(prior)))
        totals = xp.where(totals > 0, totals, xp.nan)[:, None]
        if self.kind == "likelihood":
            ratios = xp.where(totals > 0, scores, xp.nan)
        else:
            ratios = scores * (1 / totals) * like(values, 1 / prior)
        return for_all_classes(ratios, self._column_of_each, len(prior), prior)

    def reference_report(self, readings: Readings) -> Floats:
        values = readings.numbers()[0]
        if np.isnan(values).any() or (self.positive is None and (values == self._lowest_score).all()):
            return np.full(len(self._classes), np.nan)
        values = values[self._columns(readings, len(values))]
        prior = self.prior_
        if self.positive is not None:
            values = np.append(values, {"probability": max(1 - values[0], 0), "logit": 0, "likelihood": 1}[self.kind])
            prior = np.bincount(self._column_of_each, prior)
        if self.kind != "likelihood":
            values = (softmax(values) if self.kind == "logit" else values / values.sum()) / prior
        return np.array([values[column] if column < len(values) else prior @ values for column in self._column_of_each])

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        fields = self._names[self._scored].tolist()
        neutral = {"probability": 1 / max(len(fields), 2), "logit": 0, "likelihood": 1}[self.kind]
        return {"fields": fields, "scale": self.kind, "example": [neutral] * len(fields)}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        logits = rng.normal(scale=3, size=example.shape)
        return logits if self.kind == "logit" else expit(logits)

    @property
    def _lowest_score(self) -> float:
        """The score that rules a class out."""
        return -np.inf if self.kind == "logit" else 0.0

    def _in_range(self, values: Any) -> Any:
        below_top = values <= _MAX_PROBABILITY if self.kind == "probability" else values < np.inf
        return below_top & (values >= self._lowest_score)

    def _columns(self, readings: Readings, width: int) -> Integers | slice:
        """Return the columns in the order of the classes."""
        if self.positive is not None and width != 1:
            readings.refuse(f"has {width} columns, but positive= reads one score a row. Drop one or the other.")
        if self.positive is not None or (readings.fields is None and width == len(self._known) > 1):
            return slice(None)
        positions = class_positions(readings, self._names, self._known)
        if not np.array_equal(np.sort(positions), self._known):
            readings.refuse(
                f"has scores for {listing(self._names[positions])}, but had them for "
                f"{listing(self._names[self._known])} in fit. Give the same columns."
            )
        return np.argsort(positions)

    def _check(self, readings: Readings, values: Floats) -> None:
        """Raise or warn about the invalid scores that made some reports missing."""
        readings.reject(values == np.inf, "A score cannot be infinite. Clip it, or make the row NaN if it is missing.")
        mend = f"A {self.kind} cannot be negative. For logits, use Scores(kind='logit')."
        readings.reject(values < self._lowest_score, mend)
        mend = "A probability cannot exceed 1. Divide percentages by 100, or set kind='logit' or 'likelihood'."
        readings.reject(~self._in_range(values) & ~np.isnan(values), mend)
        if self.positive is None:
            readings.note(readings.incomplete(), "lacks some of its scores in {rows}. Those reports count as missing.")
            ruled_out = (values == self._lowest_score).all(axis=1)
            readings.note(ruled_out, "rules out every class in {rows}. Those reports count as missing.")
