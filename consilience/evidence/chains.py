"""Batches of consonant mass functions. Their focal sets are nested, so each is a prefix of one ranking of classes."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from consilience.core.compiling import Kernels
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence import chain_steps
from consilience.evidence.construction import Construction
from consilience.evidence.sets import rounded

Approximation = Literal["summation", "klx", "inner", "outer"]
_KERNELS = Kernels("consilience.evidence.kernels.chains")
# The NumPy implementation makes about this many passes over each probability.
_WORK_OF_A_VALUE = 8
# The x of the k-l-x approximation in a batch: the mass that it may discard.
KLX_LOSS = 0.01


@dataclass(frozen=True)
class Chains:
    """One consonant mass for each row and source.

    Attributes
    ----------
    order : (rows, sources, classes) integer array
        The classes, the most probable first.
    sizes, masses : (rows, sources, sets) arrays
        The focal sets, the smallest first.
    counts : (rows, sources) integer array
        The number of focal sets, or 0 where the source is missing.
    """

    order: Integers
    sizes: Integers
    masses: Floats
    counts: Integers


def chains_of(
    probabilities: Floats,
    present: Booleans,
    reliability: Floats,
    construction: Construction,
    approximation: Approximation,
    k: int,
) -> Chains:
    """Build, discount and approximate the masses. The probabilities must be valid even where a source is missing."""
    steps = _steps_for(probabilities)
    order, dense = _ranked_masses(steps, probabilities, reliability, construction)
    k = min(k, probabilities.shape[-1])
    if approximation == "summation":
        steps.sum_rest(
            dense.reshape(-1, dense.shape[-1]),
            _descending_order(steps, dense)[..., : k - 1].reshape(present.size, k - 1),
        )
    elif approximation == "klx":
        heaviest = _descending_order(steps, dense)[..., :k]
        kept = np.take_along_axis(dense, heaviest, axis=-1)
        kept *= rounded(np.cumsum(kept, axis=-1) - kept) < rounded(1 - KLX_LOSS)
        dense[:] = 0
        np.put_along_axis(dense, heaviest, kept / kept.sum(axis=-1, keepdims=True), axis=-1)
    else:
        steps.cluster(dense.reshape(-1, dense.shape[-1]), k, approximation == "outer")
    return Chains(order, *steps.packed(dense, present, k))


def _descending_order(steps: Any, values: Floats) -> Integers:
    """Return a stable descending argsort of the last axis.

    Sorting keys that carry each index in their low bits is several times faster than calling argsort.
    """
    bits = values.shape[-1].bit_length()
    keys = steps.sort_keys(np.ascontiguousarray(values).reshape(-1, values.shape[-1]), bits).reshape(values.shape)
    keys.sort(axis=-1)
    keys &= (1 << bits) - 1
    return keys


def contours_of(probabilities: Floats, reliability: Floats, construction: Construction) -> Floats:
    """Return the plausibility of each class under each discounted mass, over (rows, sources, classes)."""
    if construction == "bayesian":
        return reliability[..., None] * probabilities + (1 - reliability[..., None])
    order, dense = _ranked_masses(_steps_for(probabilities), probabilities, reliability, construction)
    contours = np.empty(dense.shape)
    np.put_along_axis(contours, order, np.cumsum(dense[..., ::-1], axis=-1)[..., ::-1], axis=-1)
    return contours


def _steps_for(probabilities: Floats) -> Any:
    return _KERNELS.for_work(_WORK_OF_A_VALUE * probabilities.size) or chain_steps


def _ranked_masses(
    steps: Any, probabilities: Floats, reliability: Floats, construction: Construction
) -> tuple[Integers, Floats]:
    order, number = _descending_order(steps, probabilities), get_args(Construction).index(construction)
    return order, steps.construct(probabilities, order, number, np.array(reliability))
