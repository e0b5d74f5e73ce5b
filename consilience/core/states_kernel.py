"""The compiled look-up of `StateCoder`."""

import numpy as np

from consilience.core.kernels import kernel
from consilience.core.numerics import UNKNOWN, Array, Integers


@kernel
def look_up(values: Array, positions: Integers, codes: Integers) -> bool:
    """Fill `codes` with each value's position, MISSING for NaN, or UNKNOWN. Return whether any was unknown."""
    unknown = False
    last = len(positions) - 1.0
    for row in range(len(values)):
        value = np.float64(values[row])
        # No branch depends on the value: missing readings come at random, and would be mispredicted.
        clipped = value if value > 0.0 else 0.0
        whole = np.int32(clipped if clipped < last else last)
        code = (positions[np.uint32(whole)] - UNKNOWN) * (whole == value) + UNKNOWN + (value != value)
        codes[row] = code
        unknown |= code == UNKNOWN
    return unknown
