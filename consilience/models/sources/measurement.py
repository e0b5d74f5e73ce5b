"""A source that reports one number."""

from collections.abc import Sequence
from itertools import count, pairwise
from numbers import Integral
from typing import Literal, Self

import numpy as np

from consilience.core.numerics import MISSING, Floats, Integers
from consilience.core.readings import Readings
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import MAX_STATES
from consilience.models.sources.quantisers import percentiles, quantile_edges, uniform_edges

_INFINITE = "A measurement must be finite. Write NaN if it is missing."


class Measurement(Source):
    """One number, cut into levels. A value beyond the training range falls in the nearest level.

    Parameters
    ----------
    levels : int
    quantiser : {"quantile", "uniform"}
        "quantile" puts about as many training rows in each level. "uniform" is the quantiser of Buonanno et al.
        (2021): equal steps from 0 to the `cap`-th percentile.
    cap : float
        The percentile at which the uniform quantiser ends.
    pseudo_count, smoothing
        As for `Category`.

    Attributes
    ----------
    edges_ : array
        A value's level is the number of edges strictly below it.
    """

    threadsafe = ordered = True

    def __init__(
        self,
        levels: int = 10,
        *,
        quantiser: Literal["quantile", "uniform"] = "quantile",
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
        """Return the source of Buonanno et al. (2021): ten equal levels, smooth evidence and no pseudo-count."""
        return cls(quantiser="uniform", cap=cap, pseudo_count=0, smoothing=1e-5)

    def fit(self, readings: Readings, training: Training) -> Self:
        if not (isinstance(self.levels, Integral) and 1 <= self.levels <= MAX_STATES):
            readings.refuse(f"has levels={self.levels!r}. Give a whole number from 1 to {MAX_STATES:,}.")
        if self.quantiser not in ("quantile", "uniform"):
            readings.refuse(f"has quantiser={self.quantiser!r}. Give 'quantile' or 'uniform'.")
        if not 50 < self.cap <= 100:
            readings.refuse(f"has cap={self.cap!r}. Give a percentile above 50 and up to 100, such as 95.")
        values = _numbers(readings)
        readings.reject(np.isinf(values), _INFINITE)
        order = np.argsort(values)
        order = order[~np.isnan(values[order]) & (training.weights[order] > 0)]
        values, weights = values[order], training.weights[order]
        if not len(values) or values[0] == values[-1]:
            self.edges_: Floats = np.empty(0)
        elif self.quantiser == "uniform":
            self.edges_ = uniform_edges(values, weights, self.levels, self.cap)
        else:
            self.edges_ = quantile_edges(values, weights, self.levels)
        self.states_ = _intervals(self.edges_)
        cuts = [0, *np.searchsorted(values, self.edges_, side="right"), len(values)]
        # An empty level is stood for by its upper edge, or the last by the next number above its lower.
        edges = [*self.edges_, np.nextafter(self.edges_[-1], np.inf) if len(self.edges_) else np.nan]
        self._medians: list[float] = [
            float(percentiles(values[start:stop], weights[start:stop], 0.5) if stop > start else edge)
            for (start, stop), edge in zip(pairwise(cuts), edges, strict=True)
        ]
        return self

    def report(self, readings: Readings) -> Integers:
        values = _numbers(readings)
        readings.reject(np.isinf(values), _INFINITE)
        return np.where(np.isnan(values), MISSING, np.searchsorted(self.edges_, values))

    def typical_readings(self) -> Sequence[float]:
        return self._medians


def _numbers(readings: Readings) -> Floats:
    values = readings.single()
    return values if values.dtype == np.float64 else readings.numbers()[:, 0]


def _intervals(edges: Floats) -> list[str]:
    """Name each level by its interval, with enough digits to tell the edges apart."""
    digits = next(digits for digits in count(4) if len({f"{edge:.{digits}g}" for edge in edges}) == len(edges))
    return [f"({low:.{digits}g}, {high:.{digits}g}]" for low, high in pairwise([-np.inf, *edges, np.inf])]
