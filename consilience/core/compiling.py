"""Decide when Numba is worth its cost. Every kernel has a twin in NumPy, which serves until then."""

from importlib import import_module
from typing import Any

#: Kernels are loaded once their twins have been given this many values, in one long batch or over many calls.
WORTH_COMPILING = 2**22
# NumPy's fixed costs make even the smallest call as slow as this many values.
_CALL_VALUES = 2**11


class Kernels:
    """A module of kernels. Neither it nor Numba is imported until enough work has been asked of it."""

    def __init__(self, module: str) -> None:
        self._module, self._values = module, 0
        self._loaded: Any = None

    def for_work(self, values: int) -> Any:
        """Count a job of about so many `values`. Return the module if it is to do the job, or None if NumPy is."""
        self._values += max(values, _CALL_VALUES)
        if self._values < WORTH_COMPILING:
            return None
        if self._loaded is None:
            self._loaded = import_module(self._module)
        return self._loaded
