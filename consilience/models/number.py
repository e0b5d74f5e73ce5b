"""The estimator for sources that all estimate one number."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Final, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score

from consilience.core.aliases import RowValues, SourceData, Targets
from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.core.records import stored_estimator
from consilience.core.wording import counted, listing, require_known, show
from consilience.models.data.inputs import read_sources
from consilience.models.data.labels import read_groups, read_labels
from consilience.models.data.long_form import holds_answers
from consilience.models.numbers.learning import Rows, learn
from consilience.models.numbers.model import Mixture, NumberModel

#: The default of `robustness`.
NUMBER_ROBUSTNESS: Final = 0.25
MAX_SOURCES = 200


@stored_estimator(model="model_", table="table_", columns="n_features_in_", headers="feature_names_in_")
class NumberFusion(RegressorMixin, BaseEstimator):
    """Fuse sources that estimate one number, such as thermometers or forecasts, when some are missing or faulty.

    Each column of `X` is a source, in any units. The readings x are multivariate Student-t, and the number y is a
    weighted sum of them plus an error. A missing source is marginalised out, and so is a faulty one, whose reading is
    unrelated to the others. The result is a mixture over hypotheses h, each a set of faulty sources:

        p(y | x) = sum_h p(h | x) t(y | x without h)
        p(h | x) ∝ p(h) t(x without h) prod_{i in h} g(x_i)

    Here t is a Student-t density, and g is a source's marginal density with a heavier tail. Each row is answered
    independently, so there is no `sequences` argument. There is no `adapt` or `partial_fit` either: after drift, fit
    again.

    Parameters
    ----------
    robustness : float, default 0.25
        The fraction of rows in which a fault is expected, beyond the faults seen in training. It is at least 0 and
        below 1. A lower value gives slightly narrower intervals.

    Attributes
    ----------
    n_features_in_ : int
        The number of sources.

    Examples
    --------
    Thermometer b reads 2 degrees too high, and c reads 1 too low. In the new row c has failed.

    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(20, 5, 200)
    >>> X = {name: truth + offset + rng.normal(0, 0.3, 200) for name, offset in {"a": 0, "b": 2, "c": -1}.items()}
    >>> fusion = NumberFusion().fit(X, truth)
    >>> result = fusion.infer({"a": [25.0], "b": [27.0], "c": [85.0]})
    >>> result["estimate"].values.round(), fusion.suspect(result).values.tolist()
    (array([25.]), ['c'])
    """

    model_: NumberModel
    #: How the command line read the training table, if it made this model.
    table_: dict[str, Any]

    def __init__(self, *, robustness: float = NUMBER_ROBUSTNESS) -> None:
        self.robustness = robustness

    @property
    def sources_(self) -> list[str]:
        """The names of the sources, one for each column of `X`."""
        return list(self._fitted().sources.names)

    @property
    def labelled_(self) -> int:
        """The number of training rows that had a label."""
        return self._fitted().labelled

    def fit(
        self,
        X: SourceData,
        y: "Targets | None" = None,
        *,
        groups: "RowValues | None" = None,
        sample_weight: "RowValues | None" = None,
    ) -> Self:
        """Learn each source's offset, gain and noise, and how the sources' errors are correlated.

        Parameters
        ----------
        X : SourceData
            Numeric readings, with NaN where missing. Each column is one source, and there may be up to 200.
        y : array-like of shape (rows,), optional
            The true numbers. Rows with None or NaN still help to estimate the sources' correlations. Without `y`, the
            number is the sources' consensus, in the units of the typical source.
        groups : array-like of shape (rows,), optional
            Rows of one group are held out together in cross-validation. By default, consecutive rows are.
        sample_weight : array-like of shape (rows,), optional
            The relative weight of each row. By default all are equal.

        Returns
        -------
        self

        Examples
        --------
        Without labels, three sources that read 1 too low, correctly and 1 too high agree on the middle one.

        >>> t = np.arange(30.0)
        >>> NumberFusion().fit({"a": t - 1, "b": t, "c": t + 1}).predict({"a": [9], "b": [10], "c": [11]}).round(1)
        array([10.])
        """
        if not (isinstance(self.robustness, Real) and 0 <= self.robustness < 1):
            raise ValueError(f"robustness is {show(self.robustness)}. Give a share of rows from 0 to below 1.")
        with _by_column(read_sources(X, None, type(self).__name__)) as batch:
            names = list(map(str, batch.columns))
            if "label" in names:
                raise ValueError(
                    "No source can be called 'label'. If it is the target, drop it from X; else rename it."
                )
            if len(names) > MAX_SOURCES:
                raise ValueError(f"There are {len(names):,} sources; the limit for a number is {MAX_SOURCES}.")
            labels, weights = _labels(y, batch), read_weights(sample_weight, batch)
            values = values_of(batch, names, slice(0, batch.rows))
            usable = np.isfinite(values[weights > 0]).any(axis=1).sum()
            if usable < 2:
                raise ValueError(f"X has {counted(usable, 'sample')} with a reading and a weight. Give at least 2.")
            grouped = read_groups(groups, batch)
            rows = Rows(values, labels, weights, np.arange(batch.rows) if grouped is None else grouped)
            model = learn(names, rows, float(self.robustness))
            if unused := [name for name, used in zip(names, model.sources.used, strict=True) if not used]:
                batch.ledger.remarks.append(f"Nothing can be learned of {listing(unused)}: missing or constant in fit.")
        self.model_ = model
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and all(isinstance(header, str) for header in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)
        return self

    def predict(self, X: "SourceData | Batch") -> Floats:
        """Estimate the number in each row: the mean of the hypotheses' estimates, weighted by their probabilities.

        Parameters
        ----------
        X : SourceData
            The readings. Any source may be missing or absent.

        Returns
        -------
        ndarray of shape (rows,)
            The estimates. A row with no reading gets the centre of the training distribution.

        Examples
        --------
        >>> celsius = np.arange(30.0)
        >>> fusion = NumberFusion().fit({"c": celsius, "f": 32 + 1.8 * celsius}, celsius)
        >>> fusion.predict({"c": [10, None], "f": [50, 68]}).round()
        array([10., 20.])
        """
        with self._read(X) as batch:
            return self._answers(batch, 1, lambda _, mixture: self.model_.estimate(mixture)[:, None])[:, 0]

    def score(self, X: SourceData, y: Targets, sample_weight: "RowValues | None" = None) -> float:
        """Return the coefficient of determination, R², on the labelled rows.

        Parameters
        ----------
        X : SourceData
            The readings.
        y : array-like of shape (rows,)
            The true numbers. Rows with None or NaN are skipped.
        sample_weight : array-like of shape (rows,), optional
            The weight of each row. By default all are equal.

        Returns
        -------
        float
            1 for exact estimates, and 0 for estimates no better than the mean of `y`.
        """
        batch = self._read(X)
        labels, weights = _labels(y, batch), read_weights(sample_weight, batch)
        known = ~np.isnan(labels)
        return float(r2_score(labels[known], self.predict(batch)[known], sample_weight=weights[known]))

    def quantiles(self, X: SourceData, levels: ArrayLike = (0.05, 0.5, 0.95)) -> xr.DataArray:
        """Return quantiles of each row's predictive distribution.

        Parameters
        ----------
        X : SourceData
            The readings.
        levels : array-like of shape (quantiles,), default (0.05, 0.5, 0.95)
            Probabilities above 0 and below 1.

        Returns
        -------
        DataArray
            Over `sample` and `quantile`.

        Examples
        --------
        The source's error has a standard deviation of 1, so about 68% of the distribution lies within 1 of the reading.

        >>> truth = np.arange(200.0)
        >>> fusion = NumberFusion().fit({"a": truth + np.random.default_rng(0).normal(size=200)}, truth)
        >>> fusion.quantiles({"a": [100]}, [0.16, 0.5, 0.84]).values.round()
        array([[ 99., 100., 101.]])
        """
        wanted = np.atleast_1d(levels)
        if not (wanted.dtype.kind == "f" and wanted.ndim == 1 and len(wanted) and ((wanted > 0) & (wanted < 1)).all()):
            raise ValueError(f"levels is {show(levels)}. Give probabilities above 0 and below 1, such as [0.05, 0.95].")
        wanted = wanted.astype(float)
        with self._read(X) as batch:
            found = self._answers(batch, len(wanted), lambda _, mixture: self.model_.quantiles(mixture, wanted))
        return xr.DataArray(found, {"quantile": wanted}, ("sample", "quantile")).assign_coords(batch.coordinate())

    def infer(self, X: SourceData, level: float = 0.9) -> xr.Dataset:
        """Estimate the number in each row, with a prediction interval and each source's probability of a fault.

        Parameters
        ----------
        X : SourceData
            The readings.
        level : float, default 0.9
            The probability that the central interval contains the number.

        Returns
        -------
        Dataset
            Over `sample`: the `estimate`, and the interval's ends `lower` and `upper`. Over `sample` and `source`:
            `present`, and `fault`, the probability that the reading is unrelated to the others.

        Examples
        --------
        >>> t = np.arange(30.0)
        >>> result = NumberFusion().fit({"a": t, "b": t + 2, "c": t - 1}, t).infer({"a": [10], "b": [12], "c": [-999]})
        >>> result["estimate"].values.round(), result["fault"].values.round()
        (array([10.]), array([[0., 0., 1.]]))
        """
        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level is {show(level)}. Give a probability above 0 and below 1, such as 0.9.")
        level = float(level)
        ends = np.array([1 - level, 1 + level]) / 2

        def answer(values: Floats, mixture: Mixture) -> Floats:
            return np.column_stack(
                [self.model_.estimate(mixture), self.model_.quantiles(mixture, ends), mixture.fault, ~np.isnan(values)]
            )

        count = len(self.sources_)
        with self._read(X) as batch:
            found = self._answers(batch, 3 + 2 * count, answer)
        variables: dict[str, Any] = {
            name: ("sample", found[:, at]) for at, name in enumerate(("estimate", "lower", "upper"))
        }
        variables["present"] = ("sample", "source"), found[:, 3 + count :] > 0
        variables["fault"] = ("sample", "source"), found[:, 3 : 3 + count]
        result = xr.Dataset(variables, {"source": self.sources_}, {"level": level})
        return result.assign_coords(batch.coordinate())

    def suspect(self, result: xr.Dataset) -> xr.DataArray:
        """Name the source that is most likely to be faulty in each row.

        Parameters
        ----------
        result : Dataset
            The result of `infer`.

        Returns
        -------
        DataArray
            Over `sample`: the source with the highest `fault` if that is above 0.5, or else None.

        Examples
        --------
        >>> t = np.arange(30.0)
        >>> fusion = NumberFusion().fit({"a": t, "b": t + 2, "c": t - 1}, t)
        >>> fusion.suspect(fusion.infer({"a": [10, 10], "b": [12, 25], "c": [9, 9]})).values.tolist()
        [None, 'b']
        """
        fault = result["fault"].transpose(..., "source")
        chances = fault.to_numpy()
        names = np.array([*fault["source"].values.tolist(), None], dtype=object)
        names = names[np.where(chances.max(axis=-1) > 0.5, chances.argmax(axis=-1), -1), ...]
        layout = fault.isel(source=0, drop=True)
        return xr.Dataset({"suspect": labels_variable(tuple(map(str, layout.dims)), names)}, layout.coords)["suspect"]

    def summary(self) -> xr.Dataset:
        """Describe each source, whose reading is modelled as `offset + gain * number` plus an error.

        Returns
        -------
        Dataset
            Over `source`:

            - `rows`: the number of training rows in which it reported.
            - `offset` and `gain`: as in the formula above.
            - `noise`: the typical size of its error, in its own units.
            - `overlap`: the fraction of that error's variance which the other sources' errors explain.
            - `weight`: its weight in the estimate when all sources are present. The weights sum to 1.
            - `worth`: the relative rise in the typical error without it. It is near 0 for a redundant source.
            - `fault_rate`: the fraction of its training readings that were faulty.

        Examples
        --------
        >>> celsius = np.arange(30.0)
        >>> summary = NumberFusion().fit({"c": celsius, "f": 32 + 1.8 * celsius}, celsius).summary().sel(source="f")
        >>> round(summary["offset"].item(), 1), round(summary["gain"].item(), 1)
        (32.0, 1.8)
        """
        variables = {name: ("source", np.array(values)) for name, values in self._fitted().description().items()}
        return xr.Dataset(variables, {"source": self.sources_})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.required = False
        return tags

    def _fitted(self) -> NumberModel:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")
        return self.model_

    def _read(self, X: Any) -> Batch:
        names = self.sources_
        if isinstance(X, Batch):
            return X
        # A mapping may hold several columns under one name.
        batch = _by_column(read_sources(X, None if isinstance(X, Mapping) else names, type(self).__name__))
        require_known(batch.columns, names, noun="source", where="X")
        return batch

    def _answers(self, batch: Batch, width: int, answer: Callable[[Floats, Mixture], Floats]) -> Floats:
        """Fill a (rows, `width`) array a chunk at a time, from the readings and their mixture."""
        names = self.sources_
        out = np.empty((batch.rows, width))

        def work(rows: slice) -> None:
            values = values_of(batch, names, rows)
            out[rows] = answer(values, self.model_.mixture(values))

        for_chunks(work, batch.rows, (1 + len(names)) * (len(names) + 12 + 3 * width))
        return out


def _by_column(batch: Batch) -> Batch:
    """Split each source with several columns into one source per column, named as `table` names that column."""
    columns: dict[Hashable, Any] = {}
    for name, column in batch.columns.items():
        if np.ndim(column.values) == 1:
            is_objects = isinstance(column.values, np.ndarray) and column.values.dtype == object
            if is_objects and holds_answers(readings := batch.readings(name)):
                readings.refuse(
                    "is a table of raters' answers, but a NumberFusion needs one column per rater. "
                    "Give table.pivot(index='item', columns='rater', values='answer')."
                )
            columns[name] = column
            continue
        frame = pd.DataFrame(column.values)
        positions = range(frame.shape[1]) if column.positions is None else column.positions
        for at, position in enumerate(positions):
            header = f"{name}.{column.fields[at]}" if column.fields else f"{name}.#{at}" if len(positions) > 1 else name
            columns[header] = replace(column, values=frame.iloc[:, position], fields=None, positions=None)
    return replace(batch, columns=columns)


def values_of(batch: Batch, names: list[str], rows: slice) -> Floats:
    """Return the (rows, sources) readings of some rows, with NaN where they are missing."""
    values = np.full((rows.stop - rows.start, len(names)), np.nan)
    for at, name in enumerate(names):
        if name in batch.columns:
            values[:, at] = _numbers(batch.readings(name, rows))
    return values


def _labels(y: Any, batch: Batch) -> Floats:
    labels = read_labels(y, batch)
    numbers = _numbers(labels)
    labels.reject(np.isinf(numbers), "A label must be finite: correct it, or write NaN if it is not known.")
    if y is not None and np.isnan(numbers).all():
        labels.refuse("holds no label. To learn from the sources alone, leave it out.")
    return numbers


def _numbers(readings: Readings) -> Floats:
    if readings.values.dtype.kind in "mM":
        readings.refuse("holds dates or durations, but a number was expected. Leave it out, or convert it.")
    return readings.numbers()[:, 0]
