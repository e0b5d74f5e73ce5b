"""The base class of all sources: what a fusion needs from one sensor, model or rater."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator

from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.training import Training
from consilience.models.sources.known import is_table
from consilience.models.sources.tables import TablePrior

_MOST_DESCRIBED = 64


class Source(BaseEstimator, ABC):
    """Turn the raw readings of one sensor or model into reports. Subclass it to add a kind of source.

    A report is one of two things:

    - A state, if the source sets `states_`. The fusion learns the probability of each state given each class.
    - A likelihood for each class, on any scale, if the source leaves `states_` as None.

    A subclass implements `fit`, and either `report` or `report_array`. Only a source with `report_array` can be
    exported to ONNX. All other methods have defaults. As in any scikit-learn estimator, the settings are the arguments
    of `__init__`, stored under their own names.

    Attributes
    ----------
    states_ : sequence or None, default None
        The names of the states. Set it in `fit` if the reports are states.
    needs_labels : bool, default False
        Set it on the class if `fit` learns from the labels, and report out of fold in `fit_report`. In a fit without
        labels, the source is given the labels on which the other sources agree.
    ordered : bool, default False
        Set it on the class if the states are consecutive bins of one quantity, so that neighbours are alike.
    threadsafe : bool, default False
        Set it on the class if `report` may run on several threads at once.
    pseudo_count : float or None, default None
        The count added to each cell of the source's conditional probability table. None means that it is learned.
    smoothing : float, default 0
        The probability that a reported state is really one of the other states.

    Examples
    --------
    >>> from consilience import BayesFusion
    >>> class Frost(Source):
    ...     def fit(self, readings, training):
    ...         self.states_ = ["frost", "thaw"]
    ...         return self
    ...
    ...     def report(self, readings):
    ...         degrees = readings.numbers()[:, 0]
    ...         return np.where(np.isnan(degrees), -1, degrees > 0)
    >>> fusion = BayesFusion.naive({"air": Frost()}).fit({"air": [-3, -1, 4, 9]}, ["ice", "ice", "wet", "wet"])
    >>> fusion.predict({"air": [-8, 2]}).tolist()
    ['ice', 'wet']
    """

    threadsafe: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False
    ordered: ClassVar[bool] = False
    states_: Sequence[Any] | None = None
    pseudo_count: Any = None
    smoothing: float = 0.0
    #: Whether it is fitted jointly with the other sources on all rows at once, so that it cannot hold out new rows.
    needs_others: ClassVar[bool] = False
    #: Whether equal states imply equal readings. If not, a frozen sensor is detected from its raw values.
    exact_states: ClassVar[bool] = False
    #: Whether it implements `recognition`, which detects rows that belong to none of the classes.
    recognises: ClassVar[bool] = False
    #: Whether its readings are numbers, so that text among them is an error.
    numeric: ClassVar[bool] = False
    #: Whether its readings are names, even those that consist of digits.
    worded: ClassVar[bool] = False
    #: If the states are (answer, confidence bin) pairs, the number of bins per answer. The last is "no confidence".
    graded_levels: Any = 0
    #: Whether the bins are so narrow that the table must be smoothed across neighbouring bins.
    fine_: bool = False
    #: Whether the last state stands for a missing reading. That state is counted in training, so that a source which
    #: votes for only some classes is informative, but `report` never returns it.
    silent_: bool = False
    #: The hierarchy of the classes, if some of its states name coarser ones.
    hierarchy_: Hierarchy | None = None

    @abstractmethod
    def fit(self, readings: Readings, training: Training) -> Self:
        """Learn whatever `report` needs, and set `states_` if the reports are states.

        Parameters
        ----------
        readings : Readings
            This source's training readings. Some rows, or all, may be missing.
        training : Training
            The classes, and the labels, weights and groups of those rows.

        Returns
        -------
        self
        """

    def report(self, readings: Readings) -> Array:
        """Convert readings to reports.

        To reject a reading as out of distribution, call `readings.set_aside` and report it as missing. The default
        calls `report_array`, and sets aside each complete reading that it reports as missing.

        Parameters
        ----------
        readings : Readings
            Consecutive rows. A long input comes in several chunks.

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            Positions in `states_`, with -1 where missing; or likelihoods, with a row of NaN where missing.
        """
        values = readings.numbers()
        reports = self.report_array(values)
        missing = reports < 0 if reports.ndim == 1 else np.isnan(reports[:, 0])
        readings.set_aside(missing & ~np.isnan(values).any(axis=1))
        return reports

    def report_array(self, values: Any) -> Any:
        """Convert numeric readings to reports in the array API, so that the same code runs in NumPy and in ONNX.

        An exported graph cannot raise an error, so report an invalid reading as missing.

        Parameters
        ----------
        values : array of shape (rows, fields)
            Floats, with NaN where missing.

        Returns
        -------
        array of shape (rows,) or (rows, classes)
            As from `report`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method report or report_array.")

    def numbers(self, readings: Readings) -> Floats | None:
        """Return the (rows, fields) raw values for the covariance term, or None if the readings are not quantities."""
        return None

    def reference_report(self, readings: Readings) -> Any:
        """Report on one row by the simplest possible code, for `cross_check`. The default calls `report`.

        Parameters
        ----------
        readings : Readings
            One row.

        Returns
        -------
        int or ndarray of shape (classes,)
            That row's report.
        """
        return self.report(readings)[0]

    def follows_report(self, method: str) -> bool:
        """Return whether `method` still matches `report`: no subclass below it has overridden how reports are made."""
        written = (vars(cls) for cls in type(self).__mro__)
        return method in next(names for names in written if names.keys() & {method, "report", "report_array"})

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        """Describe this source's input for the metadata of an exported file. The default is a single field.

        Parameters
        ----------
        name : str
            The source's name.
        classes : ndarray of shape (classes,)
            The fusion's classes.

        Returns
        -------
        dict
            "fields" lists the names of the columns, and "example" lists a typical value for each.
        """
        return {"fields": [name], "example": [0]}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        """Generate plausible readings on which an exported file is tested. The default adds Gaussian noise.

        Parameters
        ----------
        example : ndarray of shape (rows, fields)
            The example from `description`, repeated in each row.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray of shape (rows, fields)
        """
        return example + (1 + np.abs(example)) * rng.normal(size=example.shape)

    def obstacle(self, use: Literal["export", "time"]) -> str | None:
        """Return the end of an error message if this source cannot be exported or fused over time, or else None."""
        if use == "export" and not self.follows_report("report_array"):
            return f"a {type(self).__name__}, which has no report_array. Write that, or declare its output as Scores()."
        return None

    def fit_report(self, readings: Readings, training: Training) -> Array:
        """Fit, and report on the training rows. The fusion learns the source's reliability from these reports.

        A source that learns from the labels must override this and report out of fold, using `training.folds`.

        Parameters
        ----------
        readings : Readings
            As in `fit`.
        training : Training
            As in `fit`.

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            As from `report`.
        """
        return self.fit(readings, training).report(readings)

    def report_held_out(self, readings: Readings) -> Array:
        """Report on rows from which reliability is learned after `fit`, as in `partial_fit`.

        The default calls `report`. Override it if a row that was also in `fit` would get an overconfident report.

        Parameters
        ----------
        readings : Readings
            The rows.

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            As from `report`.
        """
        return self.report(readings)

    @property
    def reports_held_out(self) -> bool:
        """Whether `fit_report` guarantees that no report comes from a model that was trained on that row."""
        return self.needs_labels

    @property
    def flat_count(self) -> float | None:
        """The `pseudo_count`, unless it is a table."""
        return None if is_table(self.pseudo_count) else self.pseudo_count

    def known_table(self, classes: Array) -> Floats | None:
        """Return the (classes, states) counts that the user gave as `pseudo_count`, or None if it is no table."""
        if is_table(self.pseudo_count):
            raise ValueError(
                f"The pseudo_count of a {type(self).__name__} is one number. Only a Category takes a table."
            )
        return None

    def extended(self, readings: Readings) -> Self:
        """Return the source to use after `partial_fit` has seen more readings. This source must not be changed.

        Parameters
        ----------
        readings : Readings
            The new labelled rows.

        Returns
        -------
        Source
            This source, which is the default, or a copy with more states or a wider range.
        """
        return self

    def state_features(self, classes: Sequence[Any]) -> Floats:
        """Encode each state as a row of features of about unit scale, as input to the interaction term."""
        states = self.states_ or []
        is_vote = set(states[: len(states) - self.silent_]) <= set(classes)
        return np.empty((len(states), 0)) if is_vote or len(states) > _MOST_DESCRIBED else np.eye(len(states))

    def classes_named(self, readings: Readings, classes: Array) -> list[Any]:
        """Return any further classes that the readings name, beyond the `classes` found in the labels."""
        return []

    def typical_readings(self) -> Sequence[Any]:
        """Return a representative reading for each state, for `impute`.

        Returns
        -------
        sequence of length states
            By default, `states_`.
        """
        return self.states_ or []

    def table_prior(self, classes: Array, *, learned: bool) -> TablePrior:
        """Return the prior of its conditional probability table. Unless `learned`, the default is add-one smoothing."""
        positions = {label: position for position, label in enumerate(classes.tolist())}
        named = self.typical_readings() if self.graded_levels else self.states_ or ()
        return TablePrior(
            votes=np.array([positions.get(state, MISSING) for state in named]),
            pseudo_count=1.0 if self.flat_count is None and not learned else self.flat_count,
            smoothing=self.smoothing,
            ordered=self.ordered,
            fine=self.fine_,
            graded_levels=self.graded_levels,
            silent=self.silent_,
            covers=None if self.hierarchy_ is None else self.hierarchy_.covers(named),
        )

    @classmethod
    def claims(cls, readings: Readings) -> bool:
        """Return whether the readings of an undeclared source have a form that only this built-in kind accepts."""
        return False

    def votes(self, readings: Readings) -> list[Readings]:
        """Return the readings that may be votes for classes: one `Readings` of single values for each voter."""
        return []

    def class_groups(self) -> Integers | None:
        """Return a group number for each class if this source only distinguishes coarser classes, or else None."""
        return None if self.hierarchy_ is None else self.hierarchy_.finest_cover(self.known_values() or [])

    def known_values(self) -> Sequence[Any] | None:
        """Return the only values that the fitted source accepts, or None if it accepts any."""
        return None

    def example_values(self, field: Any) -> Sequence[Any]:
        """Return values of the type that `field` had in `fit`, or none if that is unknown."""
        return self.known_values() or [0.0] * self.numeric

    def coarsen(self) -> None:
        """Limit the number of states before `fit`, because each edge of a network multiplies the size of a table."""

    def recognition(self, readings: Readings) -> tuple[Floats, Floats]:
        """Return each row's log likelihood ratio for belonging to a known class, and its threshold for rejection.

        Both are 0 where the reading is missing. This is called only if `recognises` is true.
        """
        raise NotImplementedError

    def posterior_reports(self, readings: Readings, report: Array, posterior: Any) -> Iterator[Array]:
        """Yield the `report` under each draw of a `posterior`. It varies only if the source has tables of its own."""
        return repeat(report)
