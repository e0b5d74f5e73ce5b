"""Detect out-of-distribution readings by their distance from the training range."""

from dataclasses import dataclass
from typing import Any, Final, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like
from consilience.core.numerics import Floats
from consilience.core.records import stored
from consilience.models.constants import AMPLE_ROWS

#: A reading is out of distribution if it lies more than a span (the range's width) outside the range, and also
#: FAMILIAR_MARGIN times as far as the FAMILIAR_SHARE quantile of the training rows' distances from the trimmed range.
FAMILIAR_MARGIN: Final = 3.0
FAMILIAR_SHARE: Final = 0.999

# A field counts as constant if its span is below this fraction of its magnitude, or of the widest span.
_ROUNDING = 1e-12


@stored(low="fields", high="fields")
@dataclass(frozen=True, kw_only=True)
class Range:
    """The training bounds of each field, and the `reach`: how many spans outside them a row may lie."""

    low: Any
    high: Any
    reach: float

    @classmethod
    def of(cls, values: Floats) -> Self | None:
        """Return the range of (rows, fields) values, which may hold NaN, or None if there are fewer than three rows."""
        values = values[~np.isnan(values).all(axis=1)]
        if len(values) < 3:
            return None
        lowest, highest = (np.partition(sign * values, 1, axis=0)[:2] * sign for sign in (1, -1))
        # Trimming each field's extremes shows how far an in-distribution row can lie outside the range of the others.
        strayed = cls(low=lowest[1], high=highest[1], reach=0).excess(values)
        # A small sample underestimates the range, so it gets a larger reach.
        least = np.sqrt(values.shape[1]) * (1 + (AMPLE_ROWS / len(values)) ** 2)
        reach = max(least, FAMILIAR_MARGIN * np.quantile(strayed, FAMILIAR_SHARE))
        return cls(**_widened(lowest[0], highest[0]), reach=float(reach))

    def excess(self, values: Any) -> Any:
        """Return each row's Euclidean distance outside the range, in spans. Constant fields are ignored."""
        xp = array_namespace(values)
        span = self.high - self.low
        varied = span > _ROUNDING * (np.abs(self.high) + np.max(np.where(span > 0, span, 0.0)))
        low, high, unit = like(values, (self.low, self.high, np.where(varied, span, np.inf)))
        beyond = xp.maximum(low - values, values - high) / unit
        return xp.sqrt(xp.sum(xp.where(beyond > 0, xp.clip(beyond, max=1e15), 0.0) ** 2, axis=1))

    def holds(self, values: Floats) -> bool:
        """Return whether all values of the first field are present and within its range, which allows a fast path."""
        low, high = self.low[0], self.high[0]
        return bool(low <= values[0] <= high if len(values) == 1 else ((low <= values) & (values <= high)).all())

    def unfamiliar(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            # Few rows lie outside the range, and only those need measuring.
            outside = ((values < self.low) | (values > self.high)).any(axis=1)
            if np.count_nonzero(outside):
                outside[outside] = self.excess(values[outside]) > self.reach
            return outside
        return self.excess(values) > self.reach

    def extended(self, values: Floats) -> Self:
        """Widen the range to new labelled rows, if too many of them are out of distribution to be isolated errors."""
        if self.unfamiliar(values).sum() < AMPLE_ROWS:
            return self
        low = np.fmin(self.low, np.fmin.reduce(values))
        high = np.fmax(self.high, np.fmax.reduce(values))
        return type(self)(**_widened(low, high), reach=self.reach)


def _widened(low: Floats, high: Floats) -> dict[str, Floats]:
    """Round the bounds outwards, by at most a sixteenth of the span, so that an export reveals no row's value."""
    span = np.where(high - low > _ROUNDING * np.abs(high), high - low, np.nan)
    step = 2 ** np.floor(np.log2(span) - 4)
    return {"low": np.fmin(np.floor(low / step) * step, low), "high": np.fmax(np.ceil(high / step) * step, high)}
