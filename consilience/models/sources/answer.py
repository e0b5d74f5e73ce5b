"""A source that reports an answer, and how sure it is."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from consilience.core.numerics import MISSING, Floats, Integers
from consilience.core.readings import Readings
from consilience.models.constants import CONSTANTS
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.quantisers import intervals, quantile_edges

FIELDS = "answer", "confidence"


class Answer(Source):
    """A vote with a confidence, as services and language models report: the fields `answer` and `confidence`.

    The confidence may be on any scale. It is cut into levels, and the labels show what each level is worth. An answer
    without a confidence counts as the source's answers do on average. A confidence without an answer is missing.

    Attributes
    ----------
    answers_ : Category
    edges_ : array
        The edges between the levels of confidence.
    """

    threadsafe = True

    def fit(self, readings: Readings, training: Training) -> Self:
        answers, confidences = _fields(readings)
        self.answers_ = Category().fit(answers, training)
        used = np.flatnonzero(answers.present() & ~np.isnan(confidences) & (training.weights > 0))
        used = used[np.argsort(confidences[used])]
        levels = int(np.clip(np.sqrt(len(used) / CONSTANTS.confidence_rows), 2, CONSTANTS.most_confidence_levels))
        self.edges_ = quantile_edges(confidences[used], training.weights[used], levels) if len(used) else np.empty(0)
        return self._named()

    def _named(self) -> Self:
        levels = [*intervals(self.edges_), "unknown"]
        self.states_ = [f"{answer!r}, {level}" for answer in self.answers_.values_ for level in levels]
        return self

    @property
    def graded_levels(self) -> int:
        return len(self.edges_) + 2

    def report(self, readings: Readings) -> Integers:
        answers, confidences = _fields(readings)
        codes = self.answers_.report(answers)
        levels = np.where(np.isnan(confidences), self.graded_levels - 1, np.searchsorted(self.edges_, confidences))
        return np.where(codes >= 0, codes * self.graded_levels + levels, MISSING)

    def extended(self, readings: Readings) -> Self:
        extended = copy(self)
        extended.answers_ = self.answers_.extended(_fields(readings)[0])
        return extended._named()

    def typical_readings(self) -> Sequence[Any]:
        return [answer for answer in self.answers_.values_ for _ in range(self.graded_levels)]

    def state_features(self, classes: Sequence[Any]) -> Floats:
        return np.tile(np.append(np.linspace(-1, 1, self.graded_levels - 1), 0), len(self.answers_.values_))[:, None]


def has_answers(readings: Readings) -> bool:
    return sorted(str(field).lower() for field in readings.fields or ()) == list(FIELDS)


def answers_of(readings: Readings) -> Readings:
    return _fields(readings)[0]


def _fields(readings: Readings) -> tuple[Readings, Floats]:
    if readings.values.ndim == 1:
        return readings, np.full(len(readings.values), np.nan)
    names = [str(field).lower() for field in readings.fields or FIELDS[: readings.values.shape[1]]]
    if len(names) != readings.values.shape[1] or not {"answer"} <= set(names) <= set(FIELDS):
        readings.refuse("is an Answer, which takes the columns 'answer' and 'confidence'. Give those two.")
    parts = {name: replace(readings, values=readings.values[:, at], fields=None) for at, name in enumerate(names)}
    confidences = (
        parts["confidence"].numbers()[:, 0] if "confidence" in parts else np.full(len(readings.values), np.nan)
    )
    return parts["answer"], confidences
