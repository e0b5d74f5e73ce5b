"""A source that reports one number."""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from array_api_compat import array_namespace
from scipy.special import ndtri

from consilience.core.arrays import count_below
from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored_estimator
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import MAX_STATES
from consilience.models.sources.quantisers import (
    LEVELS,
    fitted_edges,
    intervals,
    percentiles,
    quantile_edges,
    uniform_edges,
)
from consilience.models.sources.ranges import Range

_INFINITE = "A measurement must be finite. Write NaN if it is missing."


@stored_estimator(
    lambda source: source.states_ is None or len(source.states_) == len(source.edges_) + 1,
    state_names="states_: states",
    edges="edges_: edges",
    medians="_medians: states",
    fine="fine_",
    range="range_",
)
class Measurement(Source):
    """One number, which is cut into bins. A value outside the training range falls in the nearest bin.

    By default the labels help to place the bins, so that a rare class has bins of its own. A value that lies outside
    the training range by more than that range's width is flagged `unfamiliar`, and counts as missing.

    Parameters
    ----------
    levels : int, optional
        The number of bins, which are then placed without the labels. By default "auto" makes up to 64 bins, plus an
        edge wherever the class changes, and the other quantisers make 10.
    quantiser : {"auto", "quantile", "uniform"}, default "auto"
        "quantile" puts about equally many training rows in each bin. "uniform" is the quantiser of Buonanno et al.
        (2021): equal steps from 0 to the `cap`-th percentile. Only "auto" flags values as `unfamiliar`.
    cap : float, default 95
        The percentile at which the uniform quantiser ends. Setting it with another quantiser is an error.
    pseudo_count : float, optional
        Added to the count of each bin in each class. By default it is learned.
    smoothing : float, default 0
        The probability that a reading really belongs to one of the other bins.

    Attributes
    ----------
    edges_ : ndarray of shape (bins - 1,)
        A value's bin is the number of edges strictly below it.
    states_ : list of str
        The interval of each bin.

    Examples
    --------
    >>> from consilience import BayesFusion
    >>> X, y = {"height": [1, 2, 3, 7, 8, 9]}, ["shrub"] * 3 + ["tree"] * 3
    >>> fusion = BayesFusion.naive({"height": Measurement(levels=2)}).fit(X, y)
    >>> fusion.sources_["height"].states_
    ['(-inf, 5]', '(5, inf]']
    >>> fusion.predict({"height": [4, 6]}).tolist()
    ['shrub', 'tree']
    """

    threadsafe = ordered = numeric = True
    range_: Range | None = None

    def __init__(
        self,
        levels: int | None = None,
        *,
        quantiser: Literal["auto", "quantile", "uniform"] = "auto",
        cap: float = 95.0,
        pseudo_count: float | None = None,
        smoothing: float = 0.0,
    ) -> None:
        self.levels = levels
        self.quantiser = quantiser
        self.cap = cap
        self.pseudo_count = pseudo_count
        self.smoothing = smoothing

    @classmethod
    def published(cls, cap: float = 95.0) -> Self:
        """Return the source of Buonanno et al. (2021): ten equal bins, a smoothing of 1e-5 and no pseudo-count.

        Parameters
        ----------
        cap : float, default 95
            The percentile at which the bins end.

        Returns
        -------
        Measurement
        """
        return cls(quantiser="uniform", cap=cap, pseudo_count=0, smoothing=1e-5)

    def fit(self, readings: Readings, training: Training) -> Self:
        levels = LEVELS[0] if self.levels is None else self.levels
        if not (isinstance(levels, Integral) and 1 <= int(levels) <= MAX_STATES):
            readings.refuse(f"has levels={self.levels!r}. Give a whole number from 1 to {MAX_STATES:,}.")
        if self.quantiser not in ("auto", "quantile", "uniform"):
            readings.refuse(f"has quantiser={self.quantiser!r}. Give 'auto', 'quantile' or 'uniform'.")
        if not 50 < self.cap <= 100:
            readings.refuse(f"has cap={self.cap!r}. Give a percentile above 50 and up to 100, such as 95.")
        if self.cap != Measurement().cap and self.quantiser != "uniform":
            readings.refuse(f"has cap={self.cap!r}, which only quantiser='uniform' uses. Give that, or leave cap out.")
        values = _numbers(readings)
        readings.reject(np.isinf(values), _INFINITE)
        order = np.argsort(values)
        order = order[~np.isnan(values[order]) & (training.weights[order] > 0)]
        values, weights = values[order], training.weights[order]
        labels = training.labels[order]
        automatic = self.quantiser == "auto" and training.steady
        self.range_ = Range.of(values[:, None]) if automatic else None
        labelled = bool((labels >= 0).sum() > min(len(labels) / 2, LEVELS[0]))
        self.fine_ = automatic and labelled and self.levels is None and self.pseudo_count is None
        if not len(values) or values[0] == values[-1]:
            self.edges_: Floats = np.empty(0)
        elif self.fine_:
            known = labels >= 0
            self.edges_ = fitted_edges(values[known], labels[known], weights[known])
        elif self.quantiser == "uniform":
            self.edges_ = uniform_edges(values, weights, levels, self.cap)
        else:
            self.edges_ = quantile_edges(values, weights, levels)
        self.states_ = intervals(self.edges_)
        cuts = [0, *np.searchsorted(values, self.edges_, side="right"), len(values)]
        # An empty bin is represented by its upper edge. The last bin has none, so it gets the next float above its
        # lower.
        edges = [*self.edges_, np.nextafter(self.edges_[-1], np.inf) if len(self.edges_) else np.nan]
        self._medians: list[float] = [
            float(percentiles(values[start:stop], weights[start:stop], 0.5) if stop > start else edge)
            for (start, stop), edge in zip(pairwise(cuts), edges, strict=True)
        ]
        return self

    def report(self, readings: Readings) -> Integers:
        values = _numbers(readings)
        if self.range_ is not None and self.range_.holds(values):
            return count_below(self.edges_, values)
        readings.reject(np.isinf(values), _INFINITE)
        return super().report(readings)

    def report_array(self, values: Any) -> Any:
        xp = array_namespace(values)
        usable = xp.isfinite(values[:, 0])
        if self.range_ is not None:
            usable = usable & ~self.range_.unfamiliar(values)
        return xp.where(usable, count_below(self.edges_, values[:, 0]), MISSING)

    def numbers(self, readings: Readings) -> Floats:
        return _numbers(readings)[:, None]

    def reference_report(self, readings: Readings) -> int:
        value = _numbers(readings)[0]
        if np.isnan(value) or (self.range_ is not None and self.range_.unfamiliar(readings.numbers())):
            return MISSING
        return sum(self.edges_ < value)

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        return {"fields": [name], "example": [float(np.median(np.nan_to_num(self._medians)))]}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        # Half are bin medians, which are rounded like real readings. The others lie between those medians.
        places = rng.uniform(0, len(self._medians) - 1, example.shape)
        places[::2] = places[::2].round()
        return np.interp(places, np.arange(len(self._medians)), self._medians)

    def coarsen(self) -> None:
        self.levels = LEVELS[0] if self.levels is None else self.levels

    def extended(self, readings: Readings) -> Self:
        extended = copy(self)
        extended.range_ = self.range_ and self.range_.extended(_numbers(readings)[:, None])
        return extended

    def state_features(self, classes: Sequence[Any]) -> Floats:
        # The bin's median preserves arithmetic relations such as products, and its normal score copes with long tails.
        values = np.nan_to_num(self._medians)
        spread = np.subtract(*np.quantile(values, [0.84, 0.16])) / 2 or 1.0
        ranks = ndtri((np.arange(len(values)) + 0.5) / len(values))
        return np.column_stack([np.clip((values - np.median(values)) / spread, -4, 4), ranks])

    def typical_readings(self) -> Sequence[float]:
        return self._medians


def _numbers(readings: Readings) -> Floats:
    values = readings.single()
    return values if values.dtype == np.float64 else readings.numbers()[:, 0]
