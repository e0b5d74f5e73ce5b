"""Turn state names into positions."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.compiling import Kernels
from consilience.core.numerics import MISSING, UNKNOWN, Array, Integers

_KERNELS = Kernels("consilience.core.states_kernel")
# This kernel compiles so quickly that each value counts as several towards the threshold for compiling.
_WORK_OF_A_VALUE = 8
# Whole-number states no larger than this are found in an array, which is some ten times faster than hashing.
_DIRECT_LIMIT = 4096
_DIRECT_TYPES = frozenset(map(np.dtype, ["f8", "f4", "i8", "i4", "i2", "i1", "u1"]))


class StateCoder:
    """Finds the position of each value among fixed states. 1 and 1.0 are the same state; 1 and "1" are not."""

    def __init__(self, states: Sequence[Any]) -> None:
        self.states = list(states)
        self._positions = {state: position for position, state in enumerate(states)}
        self._direct: Integers | None = None
        if all(_is_small_whole(state) for state in states):
            self._direct = np.full(int(max(states, default=0)) + 1, UNKNOWN, dtype=np.int32)
            self._direct[[int(state) for state in states]] = np.arange(len(states))

    def encode(self, values: Array) -> tuple[Integers, bool]:
        """Return the position of each value, or MISSING or UNKNOWN, and whether any was unknown."""
        if len(values) == 1 and values.dtype.kind in "fiubO":
            value = values.item()
            code = self._positions.get(value, UNKNOWN)
            code = MISSING if code == UNKNOWN and pd.isna(value) else code
            return np.array([code], dtype=np.int32), code == UNKNOWN
        direct = self._direct is not None and values.dtype in _DIRECT_TYPES
        if direct and (kernels := _KERNELS.for_work(_WORK_OF_A_VALUE * len(values))):
            codes = np.empty(len(values), dtype=np.int32)
            return codes, kernels.look_up(values, self._direct, codes)
        found, distinct = pd.factorize(values)
        positions = [self._positions.get(value, UNKNOWN) for value in distinct]
        return np.array([*positions, MISSING], dtype=np.int32)[found], UNKNOWN in positions


def _is_small_whole(state: Any) -> bool:
    return isinstance(state, Real) and 0 <= float(state) <= _DIRECT_LIMIT and float(state).is_integer()


def state_array(states: Sequence[Any]) -> Array:
    """Make a one-dimensional array of states that keeps their types."""
    return pd.Index(list(states), tupleize_cols=False).to_numpy()
