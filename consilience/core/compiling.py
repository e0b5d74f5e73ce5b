"""Decide when compiling with Numba pays off. Until then, each kernel's NumPy implementation is used.

Work is counted in values. One value is roughly the time that NumPy needs to look up a number, scale it and add it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib import import_module
from typing import Any

from consilience.core.kernel_cache import cache_folder

#: Kernels are compiled once NumPy has processed this many values in their place, in one batch or over many calls.
#: That is about a second of work. Compiling takes several, but only once for each installation.
WORTH_COMPILING: float = 2**26
# Kernels that an earlier run has compiled need only be loaded, which pays off after this fraction of that work.
_LOADING_SHARE = 1 / 16
# NumPy's fixed costs make even the smallest call as slow as this many values.
CALL_VALUES = 2**11

_chunks_to_come = ContextVar("chunks_to_come", default=0)


@contextmanager
def followed_by(chunks: int) -> Iterator[None]:
    """Announce that the block's work will be repeated for `chunks` more chunks, so that compiling can start at once."""
    token = _chunks_to_come.set(chunks)
    try:
        yield
    finally:
        _chunks_to_come.reset(token)


class Kernels:
    """A module of kernels. Neither it nor Numba is imported until enough work has been asked of it.

    `cost` multiplies the amount of work after which it is compiled.
    """

    def __init__(self, module: str, cost: float = 1) -> None:
        self._module = module
        self._cost = cost
        self._values = 0
        self._most_foreseen = 0

    def for_work(self, values: int) -> Any:
        """Count a job of about `values` values. Return the compiled module, or None if NumPy should do the job."""
        self._values += max(values, CALL_VALUES)
        work = self._most_foreseen = max(self._most_foreseen, self._values + values * _chunks_to_come.get())
        if work >= WORTH_COMPILING * self._cost or (work >= WORTH_COMPILING * _LOADING_SHARE and self._is_cached):
            return self._loaded
        return None

    @cached_property
    def _is_cached(self) -> bool:
        folder = cache_folder(self._module)
        return folder is not None and any(folder.rglob("*.nbc"))

    @cached_property
    def _loaded(self) -> Any:
        return import_module(self._module)
