"""A source that reports an answer together with its confidence."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import count_below
from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored_estimator
from consilience.models.constants import TELLING_ROWS
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.quantisers import LEVELS, intervals, quantile_edges
from consilience.models.sources.ranges import Range

FIELDS = "answer", "confidence"


@stored_estimator(
    lambda source: source.states_ is None or len(source.states_) == len(source.typical_readings()),
    state_names="states_",
    answers="answers_",
    edges="edges_: edges",
    range="range_",
    hierarchy="hierarchy_",
)
class Answer(Source):
    """A vote with a confidence, as services and language models report: the fields `answer` and `confidence`.

    The confidence may be on any scale. It is cut into bins, and the reliability of each bin is learned from the labels.
    An answer without a confidence has the average reliability of the source's answers. A confidence without an answer
    is missing. A confidence on another scale than in `fit`, such as 35 for 0.35, is flagged `unfamiliar`, and its
    answer counts as missing.

    Attributes
    ----------
    answers_ : Category
        The fitted source of the answers alone.
    edges_ : ndarray of shape (bins - 1,)
        The edges between the confidence bins.

    Examples
    --------
    This judge is always right when it is confident, and right half of the time when it is not.

    >>> import pandas as pd
    >>> from consilience import BayesFusion
    >>> judge = pd.DataFrame({"answer": ["yes", "no"] * 40, "confidence": [0.9] * 40 + [0.6] * 40})
    >>> y = ["yes", "no"] * 20 + ["yes", "yes", "no", "no"] * 10
    >>> fusion = BayesFusion.naive({"judge": Answer()}).fit({"judge": judge}, y)
    >>> new = pd.DataFrame({"answer": ["yes", "yes"], "confidence": [0.9, 0.6]})
    >>> fusion.predict_proba({"judge": new}).round(1)
    array([[0. , 1. ],
           [0.5, 0.5]])
    """

    threadsafe = worded = True
    range_: Range | None = None

    @classmethod
    def claims(cls, readings: Readings) -> bool:
        return sorted(str(field).lower() for field in readings.fields or ()) == list(FIELDS)

    def fit(self, readings: Readings, training: Training) -> Self:
        answers, confidences = _fields(readings)
        self.answers_ = Category().fit(answers, training)
        self.hierarchy_ = self.answers_.hierarchy_
        used = np.flatnonzero(answers.present() & ~np.isnan(confidences) & (training.weights > 0))
        used = used[np.argsort(confidences[used])]
        levels = int(np.clip(np.sqrt(len(used) / TELLING_ROWS), 2, LEVELS[0]))
        self.edges_ = quantile_edges(confidences[used], training.weights[used], levels) if len(used) else np.empty(0)
        self.range_ = Range.of(_on_both_scales(confidences[used])) if training.steady else None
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
        states = self._states(codes, confidences)
        readings.set_aside((codes >= 0) & (states < 0))
        return states

    def report_array(self, values: Any) -> Any:
        return self._states(self.answers_.report_array(values), values[:, 1])

    def _states(self, codes: Any, confidences: Any) -> Any:
        xp = array_namespace(confidences)
        levels = xp.where(xp.isnan(confidences), self.graded_levels - 1, count_below(self.edges_, confidences))
        return xp.where((codes >= 0) & ~self._unfamiliar(confidences), codes * self.graded_levels + levels, MISSING)

    def _unfamiliar(self, confidences: Any) -> Any:
        return confidences < -np.inf if self.range_ is None else self.range_.unfamiliar(_on_both_scales(confidences))

    def reference_report(self, readings: Readings) -> int:
        answers, confidences = _fields(readings)
        code = self.answers_.reference_report(answers)
        level = len(self.edges_) + 1 if np.isnan(confidences[0]) else sum(self.edges_ < confidences[0])
        return MISSING if code < 0 or self._unfamiliar(confidences) else code * self.graded_levels + level

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        confidence = float(np.median(self.edges_)) if len(self.edges_) else None
        return {"fields": list(FIELDS), "states": self.answers_.values_, "example": [0, confidence]}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        confidences = rng.choice(np.append(self.edges_, np.nan), len(example))
        return np.column_stack([self.answers_.trial_readings(example[:, 0], rng), confidences])

    def votes(self, readings: Readings) -> list[Readings]:
        return [_fields(readings)[0]]

    def known_values(self) -> list[Any]:
        return self.answers_.values_

    def example_values(self, field: Any) -> Sequence[Any]:
        return self.known_values() if str(field).lower() == "answer" else [0.0]

    def extended(self, readings: Readings) -> Self:
        extended = copy(self)
        answers, confidences = _fields(readings)
        extended.answers_ = self.answers_.extended(answers)
        extended.range_ = self.range_ and self.range_.extended(_on_both_scales(confidences))
        return extended._named()

    def typical_readings(self) -> Sequence[Any]:
        return [answer for answer in self.answers_.values_ for _ in range(self.graded_levels)]

    def state_features(self, classes: Sequence[Any]) -> Floats:
        return np.tile(np.append(np.linspace(-1, 1, self.graded_levels - 1), 0), len(self.answers_.values_))[:, None]


def _on_both_scales(confidences: Any) -> Any:
    """Pair each confidence with its logarithm. The value reveals too large a scale, and the logarithm too small."""
    xp = array_namespace(confidences)
    return xp.stack([confidences, xp.log(xp.where(confidences > 0, confidences, xp.nan))]).mT


def _fields(readings: Readings) -> tuple[Readings, Floats]:
    """Split the readings into the answers and the confidences, which are NaN if there are none."""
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
