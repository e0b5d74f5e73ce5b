"""The settings that learning must respect, and the parsing of settings given per class or per source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.numerics import Floats, Integers
from consilience.core.records import stored
from consilience.core.wording import listing, require_known, show

#: The default of `robustness`.
ROBUSTNESS = 0.5


@stored(nu="sources", fault_rate="sources", order="sources <sources")
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that learning must respect. `nu` and `fault_rate` are NaN where they are to be learned.

    `order` ranks the sources by name, and `seed` seeds the simulated faults. `changed` is true if the sources have
    drifted since they were trained, so that large corrections are expected. `joint` allows the interaction term, and
    `fading` allows out-of-distribution shrinkage.
    """

    nu: Floats
    fault_rate: Floats
    calibrate: bool
    robustness: float
    order: Integers
    seed: int
    changed: bool = False
    joint: bool = False
    fading: bool = False


def read_shares(value: Any, classes: Sequence[Any], name: str) -> Floats:
    """Read a class distribution: "uniform", or probabilities or counts, by class name or in the order of `classes`."""
    if isinstance(value, str) and value == "uniform":
        return np.full(len(classes), 1 / len(classes))
    value = value.to_series() if isinstance(value, xr.DataArray) else value
    if isinstance(value, Mapping | pd.Series):
        require_known(value.keys(), classes, noun="class", where=name)
        if absent := [label for label in classes if label not in value]:
            raise ValueError(f"{name} has no share for {listing(absent)}. Give one for every class.")
        value = [value[label] for label in classes]
    elif np.shape(value) != (len(classes),) or np.asarray(value).dtype.kind not in "fiu":
        raise ValueError(
            f"{name} is {show(value)}. Give 'uniform', a mapping from each class to its share, or the shares of "
            f"{listing(classes)} in that order."
        )
    shares = np.array(value, dtype=float)
    if not (np.isfinite(shares).all() and (shares >= 0).all() and shares.any()):
        raise ValueError(f"{name} has the shares {listing(shares)}. They must be finite, not negative, and not all 0.")
    return shares / shares.sum()


def by_source(value: Any, names: Sequence[str], name: str, *, most: float) -> Floats:
    """Read a number, or a mapping from source to number, between 0 and `most`. NaN marks what is to be learned."""
    given = dict(value.items()) if isinstance(value, Mapping | pd.Series) else dict.fromkeys(names, value)
    require_known(given, names, noun="source", where=name)
    given = {source: number for source, number in given.items() if not (isinstance(number, str) and number == "learn")}
    for source, number in given.items():
        if not (isinstance(number, Real) and 0 <= float(number) <= most):
            raise ValueError(
                f"{name} is {show(number)} for source {show(source)}. Give 'learn', or a number from 0 to {most:g}."
            )
    return np.array([given.get(source, np.nan) for source in names], dtype=float)
