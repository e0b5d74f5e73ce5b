"""What sources cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from consilience.core.numerics import Booleans, Floats
from consilience.core.wording import require_known, show


@dataclass(frozen=True, kw_only=True)
class Prices:
    """Each of the `fees` is paid once in a row if any source that it `covers`, a (fees, sources) array, is asked."""

    fees: Floats
    covers: Booleans

    @classmethod
    def of(cls, prices: Any, names: Sequence[str]) -> Self:
        """Read a mapping from a source, or a tuple of sources that share one fee, to its price."""
        if not isinstance(prices, Mapping | pd.Series):
            raise TypeError(f"prices is a {type(prices).__name__}. Give a mapping such as {{'strip': 1, 'lab': 30}}.")
        covers = np.zeros((len(prices), len(names)), dtype=bool)
        for fee, (key, price) in enumerate(prices.items()):
            covered = list(key) if isinstance(key, tuple | frozenset) else [key]
            require_known(covered, names, noun="source", where="prices")
            if not is_amount(price):
                raise ValueError(f"The price of {show(key)} is {show(price)}. Give a number, 0 or more.")
            covers[fee] = [name in covered for name in names]
        return cls(fees=np.array([price for _, price in prices.items()], dtype=float), covers=covers)

    def spent(self, asked: Booleans) -> Floats:
        """Return the price of each set of sources, which is the last axis of `asked`."""
        return (asked @ self.covers.T) @ self.fees

    @property
    def free(self) -> Booleans:
        return self.covers[self.fees > 0].sum(axis=0) == 0


def is_amount(value: Any) -> bool:
    """Tell whether a value is a finite number that is not negative."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < np.inf
