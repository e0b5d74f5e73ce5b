"""A source that reports a score for each class."""

from typing import Any, Literal, Self

import numpy as np
from scipy.special import expit, softmax

from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import listing, require_known, show
from consilience.models.data.settings import read_shares
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.columns import class_named, class_positions, named_classes

# Probabilities computed in single precision may pass 1 by this much.
_MAX_PROBABILITY = 1 + 1e-6


class Scores(Source):
    """Class scores from a model trained elsewhere. Give `fit` scores on rows that the model has not seen.

    Columns are matched to classes by name; a plain array is in the order of `classes_`. A class that has no column is
    one that the source says nothing about. A row of NaN is missing; so is one with some NaN, with a warning.

    Parameters
    ----------
    kind : {"probability", "logit", "likelihood"}
        Probabilities are scaled to sum to 1, and logits go through a softmax. Both are posteriors, so they are divided
        by `prior`. Likelihoods are used as they are.
    positive : class, optional
        The source is a detector of this class, and gives one number a row: the class's probability, its log odds, or
        its likelihood ratio against the rest.
    prior : "uniform" or mapping, optional
        The mix of classes that the model was trained on. By default, that of the rows given to `fit`.
    """

    threadsafe = True

    def __init__(
        self,
        kind: Literal["probability", "logit", "likelihood"] = "probability",
        *,
        positive: Any = None,
        prior: Any = None,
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
        self._classes = classes = training.classes
        where = f"Source {show(readings.name)}"
        known: Integers = np.arange(len(classes))
        if self.positive is not None:
            positive = class_named(self.positive, classes)
            require_known([positive], classes.tolist(), noun="class", where=f"{where}, in positive=,")
            self._positive = classes.tolist().index(positive)
        elif readings.present().any():
            known = np.sort(class_positions(readings, classes, known))
        self._known = known
        shares = (
            training.class_shares[known]
            if self.prior is None
            else read_shares(self.prior, list(classes[known]), f"{where}'s prior")
        )
        if not shares.all():
            readings.refuse("has a prior with a share of 0. Give each class that it was trained on a positive share.")
        self.prior_ = shares / shares.sum()
        return self

    def scored_classes(self) -> Integers:
        """Return the position among the classes of each column that it takes."""
        return self._known if self.positive is None else np.array([self._positive])

    def report(self, readings: Readings) -> Floats:
        values = readings.numbers()
        if values.shape[1] == 1 and np.isnan(values).all():
            return np.full((len(values), len(self._classes)), np.nan)
        if self.positive is not None:
            return self._detect(readings)
        if readings.fields is None and values.shape[1] == len(self._classes) == len(self._known):
            scores = values
        else:
            positions = class_positions(readings, self._classes, self._known)
            if not np.array_equal(np.sort(positions), self._known):
                readings.refuse(
                    f"has scores for {listing(self._classes[positions])}, but had them for "
                    f"{listing(self._classes[self._known])} in fit. Give the same columns."
                )
            scores = values[:, np.argsort(positions)]
        if self.kind == "logit":
            self._check(readings, values)
            scores = softmax(np.where(np.isneginf(scores).all(axis=1, keepdims=True), np.nan, scores), axis=1)
        totals, most = scores @ np.ones(scores.shape[1]), 1e300 if self.kind == "likelihood" else _MAX_PROBABILITY
        is_plain = not scores.size or (totals.min() > 0 and scores.min() >= 0 and scores.max() <= most)
        if not is_plain and self.kind != "logit":
            self._check(readings, values)
        totals = np.where(totals > 0, totals, np.nan)
        scale = np.where(np.isnan(totals), np.nan, 1) if self.kind == "likelihood" else 1 / totals
        ratios = scores * scale[:, None]
        if self.kind != "likelihood":
            ratios *= 1 / self.prior_
        if len(self._known) == len(self._classes):
            return ratios
        # A class that has no column gets the mean likelihood.
        whole = np.repeat((ratios @ self.prior_)[:, None], len(self._classes), axis=1)
        whole[:, self._known] = ratios
        return whole

    def _detect(self, readings: Readings) -> Floats:
        values = readings.numbers()
        if values.shape[1] != 1:
            readings.refuse(
                f"has {values.shape[1]} columns, but positive= reads one score a row. Drop one or the other."
            )
        self._check_range(readings, values)
        share = self.prior_[self._positive]
        if self.kind == "likelihood":
            yes, no = values, values * 0 + 1
        elif self.kind == "logit":
            yes, no = expit(values) / share, expit(-values) / (1 - share)
        else:
            yes, no = values / share, np.maximum(1 - values, 0) / (1 - share)
        return np.where(np.arange(len(self._classes)) == self._positive, yes, no)

    def _check_range(self, readings: Readings, values: Floats) -> None:
        readings.reject(values == np.inf, "A score cannot be infinite. Clip it, or make the row NaN if it is missing.")
        if self.kind != "logit":
            readings.reject(values < 0, f"A {self.kind} cannot be negative. For logits, use Scores(kind='logit').")
        if self.kind == "probability":
            mend = "A probability cannot exceed 1. Divide percentages by 100, or set kind='logit' or 'likelihood'."
            readings.reject(values > _MAX_PROBABILITY, mend)

    def _check(self, readings: Readings, values: Floats) -> None:
        self._check_range(readings, values)
        readings.note(readings.incomplete(), "lacks some of its scores in {rows}. Those reports count as missing.")
        nothing = -np.inf if self.kind == "logit" else 0
        readings.note(
            (values == nothing).all(axis=1), "rules out every class in {rows}. Those reports count as missing."
        )
