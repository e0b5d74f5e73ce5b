"""Convert probabilities to a mass function."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, get_args

import pandas as pd
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.wording import require_choice
from consilience.evidence.mass import Mass
from consilience.evidence.sets import rounded

Construction = Literal["inverse_pignistic", "ratio", "cumulative", "bayesian"]


def from_probabilities(
    probabilities: "Mapping[Any, float] | pd.Series | xr.DataArray | Sequence[float] | Floats",
    frame: Sequence[Hashable] | None = None,
    *,
    construction: Construction = "inverse_pignistic",
) -> Mass:
    """Build a mass function from a probability distribution.

    Parameters
    ----------
    probabilities : mapping, Series, DataArray, or array of shape (classes,)
        The probability of each class. They must sum to 1.
    frame : sequence, optional
        All the classes, in order. By default the keys of `probabilities`, or 0, 1, ... for an array.
    construction : {"inverse_pignistic", "ratio", "cumulative", "bayesian"}, default "inverse_pignistic"
        "bayesian" puts each probability on its single class. The others are consonant: with the probabilities p in
        descending order, the set of the first j classes gets

        - "inverse_pignistic": j * (p_j - p_j+1), so that the pignistic probabilities are p again;
        - "ratio": (p_j - p_j+1) / p_1, so that the plausibility transform is p;
        - "cumulative": the sum of the probabilities that tie with p_j, so that belief <= P <= plausibility.

    Returns
    -------
    Mass

    Examples
    --------
    >>> from_probabilities({"car": 0.8, "bus": 0.2})
    Mass({'car': 0.6, ('car', 'bus'): 0.4}, frame=['car', 'bus'])
    """
    require_choice(construction, get_args(Construction), "construction")
    probabilities = probabilities.to_series() if isinstance(probabilities, xr.DataArray) else probabilities
    if not isinstance(probabilities, Mapping | pd.Series):
        frame = range(len(probabilities)) if frame is None else frame
        if len(frame) != len(probabilities):
            raise ValueError(
                f"There are {len(probabilities)} probabilities for {len(frame)} classes. Give one for each class."
            )
        probabilities = dict(zip(frame, probabilities, strict=True))
    bayesian = Mass(dict(probabilities.items()), frame)
    if construction == "bayesian":
        return bayesian
    values = [bayesian.bits.get(1 << position, 0.0) for position in range(len(bayesian.frame))]
    order = sorted(range(len(values)), key=values.__getitem__, reverse=True)
    focal, bits, tie = {}, 0, 0.0
    for position, following in zip(order, [*(values[other] for other in order[1:]), 0.0], strict=True):
        bits |= 1 << position
        tie += values[position]
        drop = values[position] - following
        # A set that would split tied classes gets nothing, so their order does not matter.
        if rounded(values[position]) != rounded(following):
            focal[bits] = {"inverse_pignistic": bits.bit_count() * drop, "ratio": drop, "cumulative": tie}[construction]
            tie = 0.0
    total = sum(focal.values())
    return bayesian.with_bits({bits: mass / total for bits, mass in focal.items()})
