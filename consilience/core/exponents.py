"""Read the tempering exponents that a user gives, for each source or for each row and source."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.batch import Batch, Column, column_of
from consilience.core.numerics import Floats
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import require_known, show

# This is far above any useful exponent, and far too small to overflow a sum of logarithms.
MAX_EXPONENT = 1e6
_MEND = f"An exponent is a number from 0, which removes the evidence, to {MAX_EXPONENT:,.0f}."


class Exponents:
    """The exponents given for some of `names`, to be read a chunk at a time.

    `nu` is None, one number, a mapping or Series from name to a number or to one number a row, a DataFrame or
    DataArray over rows and names, or an array of the shape (names,) or (rows, names).
    """

    def __init__(self, nu: Any, names: Sequence[Hashable], batch: Batch, noun: str) -> None:
        given = _by_name(nu, names)
        require_known(given, names, noun=noun, where="nu")
        self._ledger = Ledger("The exponent of", batch.ledger.index)
        self.given: dict[Hashable, float | Column] = {}
        for name, value in given.items():
            subject = f"The exponent of {show(name)}"
            if np.ndim(value) > 0:
                self.given[name] = batch.match(column_of(value, subject), subject, complete=True)
            elif np.asarray(value).dtype.kind in "fiub" and 0 <= float(value) <= MAX_EXPONENT:
                self.given[name] = float(value)
            else:
                raise ValueError(f"{subject} is {show(value)}. {_MEND}")

    def over(self, default: Floats, names: Sequence[Hashable], rows: slice) -> Floats:
        """Return `default`, of the shape (names, 1) or (names, rows), with the given exponents in its place."""
        by_row = any(isinstance(value, Column) for value in self.given.values())
        nu = np.array(np.broadcast_to(default, (len(names), rows.stop - rows.start)) if by_row else default, order="C")
        for position, name in enumerate(names):
            value = self.given.get(name)
            if isinstance(value, Column):
                readings = Readings(name, value.read(rows), None, self._ledger, rows.start)
                if readings.values.ndim > 1:
                    readings.refuse(f"has the shape {np.shape(value.values)}. Give one number, or one for each row.")
                nu[position] = readings.numbers()[:, 0]
                readings.reject(~((nu[position] >= 0) & (nu[position] <= MAX_EXPONENT)), _MEND)
            elif value is not None:
                nu[position] = value
        return nu


def _by_name(nu: Any, names: Sequence[Hashable]) -> Mapping[Hashable, Any]:
    if nu is None:
        return {}
    if isinstance(nu, xr.DataArray) and "source" in nu.indexes:
        return {name: nu.sel(source=name) for name in nu.indexes["source"]}
    if isinstance(nu, Mapping | pd.Series | pd.DataFrame):
        return dict(nu.items())
    values = np.asarray(nu)
    if values.ndim == 0:
        return dict.fromkeys(names, nu)
    if values.ndim > 2 or values.shape[-1] != len(names):
        raise ValueError(
            f"nu has the shape {values.shape}, but ({len(names)},) or (rows, {len(names)}) was expected. "
            "A mapping by name is the plainest way to give it."
        )
    return dict(zip(names, values.T, strict=True))
