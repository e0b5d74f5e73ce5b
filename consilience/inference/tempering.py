"""Rescale tempering exponents to sum to the number of sources, so that tempering one does not flatten the rest."""

from typing import Literal, get_args

import numpy as np

from consilience.core.numerics import Booleans, Floats

Normalisation = Literal["rest", "all"]


def require_normalisation(normalise: Normalisation | None) -> None:
    if normalise is not None and normalise not in get_args(Normalisation):
        raise ValueError(f"normalise must be None, 'rest' or 'all', not {normalise!r}.")


def normalised(nu: Floats, present: Booleans, normalise: Normalisation) -> Floats:
    """Make the exponents of the N sources present in each row sum to N. Arrays are (sources, rows).

    "all" multiplies every exponent by N / sum(nu). "rest" is the form of Buonanno et al. (2021): the k exponents that
    differ from 1 stay, and the others become (N - the sum of those k) / (N - k), or 0 if that is negative.
    A row in which nothing can be scaled is left as it is.

    >>> normalised(np.array([[1.0], [0.5], [1.0]]), np.ones((3, 1), bool), "rest").ravel()
    array([1.25, 0.5 , 1.25])
    """
    scaled = present if normalise == "all" else present & (nu == 1)
    share = np.maximum(present.sum(axis=0) - (nu * (present & ~scaled)).sum(axis=0), 0)
    total = (nu * scaled).sum(axis=0)
    return np.where(scaled, nu * (share / np.where(total > 0, total, 1)), nu)
