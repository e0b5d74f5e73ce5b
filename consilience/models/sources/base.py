"""What an engine needs from a source."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from consilience.core.numerics import Array, Floats
from consilience.core.readings import Readings
from consilience.models.crowds.known import is_table
from consilience.models.data.training import Training

_MOST_DESCRIBED = 64


class Source(BaseEstimator, ABC):
    """Turns the raw readings of one sensor or model into reports. Subclass it to add a kind.

    A report is one of two things:

    - a state, for a source that sets `states_`. The engine learns how often each class gives each state.
    - a likelihood of each class, on any scale, for a source that does not.

    Settings are the arguments of `__init__`, stored under their own names, as in any scikit-learn estimator.
    """

    #: Whether `report` may run on several threads at once.
    threadsafe: ClassVar[bool] = False
    #: Whether `fit` learns from the labels. Without any, it is then given those on which the other sources agree.
    needs_labels: ClassVar[bool] = False
    #: The names of the states, after `fit`, if the reports are states.
    states_: Sequence[Any] | None = None
    #: Whether the states are levels of one quantity, in order.
    ordered: ClassVar[bool] = False
    #: For states that are answers, each split by confidence: how many states an answer has. The last has none.
    graded_levels: Any = 0
    #: Whether the levels are so fine that the table must be smoothed along them.
    fine_: bool = False
    #: Whether the last state is silence: counted in training, so that a vote for only some classes has weight, but
    #: never reported.
    silent_: bool = False
    #: The count added to each cell of the table of states by class. None leaves it to the engine.
    pseudo_count: Any = None
    #: The chance that a reported state is really any of the others.
    smoothing: float = 0.0

    @abstractmethod
    def fit(self, readings: Readings, training: Training) -> Self:
        """Learn whatever `report` needs. Some rows, or all, may be missing."""

    @abstractmethod
    def report(self, readings: Readings) -> Array:
        """Return positions in `states_` with -1 where missing, or (rows, classes) likelihoods with rows of NaN.

        To disbelieve a reading that is unlike any in `fit`, call `readings.set_aside` and report it as missing.
        """

    def fit_report(self, readings: Readings, training: Training) -> Array:
        """Fit, and report on the training rows. A source that learns from the labels must report out of fold here."""
        return self.fit(readings, training).report(readings)

    def report_held_out(self, readings: Readings) -> Array:
        """Like `report`, for rows that trust is to be learned from, some of which may have been in `fit`."""
        return self.report(readings)

    @property
    def reports_held_out(self) -> bool:
        """Whether `fit_report` itself makes sure that no report comes from a model that saw the row."""
        return self.needs_labels

    @property
    def flat_count(self) -> float | None:
        """The `pseudo_count`, unless it is a table."""
        return None if is_table(self.pseudo_count) else self.pseudo_count

    def known_table(self, classes: Array) -> Floats | None:
        """Return the (classes, states) counts that the user knows from elsewhere, if any."""
        if is_table(self.pseudo_count):
            raise ValueError(
                f"The pseudo_count of a {type(self).__name__} is one number. Only a Category takes a table."
            )
        return None

    def extended(self, readings: Readings) -> Self:
        """Return the source that `partial_fit` is to use from these readings on: itself, or a copy with more states."""
        return self

    def state_features(self, classes: Sequence[Any]) -> Floats:
        """Describe each state by a row of numbers of about unit size, for what it says together with other sources."""
        states = self.states_ or []
        is_vote = set(states[: len(states) - self.silent_]) <= set(classes)
        return np.empty((len(states), 0)) if is_vote or len(states) > _MOST_DESCRIBED else np.eye(len(states))

    def classes_named(self, readings: Readings, classes: Array) -> list[Any]:
        """Return the classes that the readings name beyond the `classes` of the labels, to be answers too."""
        return []

    def typical_readings(self) -> Sequence[Any]:
        """Return a reading that stands for each state, for `impute`."""
        return self.states_ or []
