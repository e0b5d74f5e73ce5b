"""The kernel decorators, and an exp and a log that the compiler can vectorise. Importing this imports Numba.

A call to the C library's exp or log keeps a loop scalar, and these two dominate the cost of message passing.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from consilience.core.kernel_cache import cache_folder
from consilience.core.numerics import LOWEST_LOG, Floats

_F = TypeVar("_F", bound=Callable[..., Any])
# Only fused multiply-add is allowed: the rest of fastmath assumes that there are no infinities, and log 0 is one.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def kernel(function: _F) -> _F:
    """Compile a function on first use and cache it on disk. It releases the GIL while it runs."""
    return _compiled(function)


def inline(function: _F) -> _F:
    """Like `kernel`, for a small function that must be inlined into its caller's loop.

    It may not allocate. In return it skips reference counting, which would cost more than its work.
    """
    return _compiled(function, forceinline=True, _nrt=False)


def summing(function: _F) -> _F:
    """Like `inline`, for sums that the compiler may reorder, and so vectorise. Its callees are not reordered."""
    return _compiled(function, forceinline=True, _nrt=False, fastmath={"contract", "reassoc"})


def _compiled(function: _F, **options: Any) -> _F:
    wrapped = numba.njit(**(_OPTIONS | options))(function)
    cache = _cache_of(function)
    if cache is not None:
        # This is what `cache=True` does, but Numba's own cache lets a failure to write end the call.
        wrapped._cache = cache
    _NOTICE.kernels[wrapped] = cache is not None
    return wrapped


class _OptionalCache(FunctionCache):
    """A cache whose I/O errors, such as a full disk or too long a path, only cost a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def _cache_of(function: Callable[..., Any]) -> _OptionalCache | None:
    """Return a cache in the folder of the function's module, or None if that cannot be written to."""
    if (folder := cache_folder(function.__module__)) is None:
        return None
    # Numba reads this setting as it makes a cache. Other libraries' kernels must stay where they are.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        cache = _OptionalCache(function)
    except RuntimeError:
        # Numba found no folder that it can write to.
        return None
    finally:
        numba.config.CACHE_DIR = theirs
    # In a fallback folder of Numba's choice, a kernel would outlive a change to a function that it inlines.
    return cache if cache.cache_path.startswith(str(folder)) else None


class _Notice(event.Listener):
    """Explains the pause when the first of our kernels is really compiled, and not just loaded."""

    def __init__(self) -> None:
        self.kernels: dict[Any, bool] = {}
        self._given = False

    def on_start(self, started: Any) -> None:
        is_kept = self.kernels.get(started.data["dispatcher"])
        if is_kept is not None and not self._given:
            self._given = True
            later = "Later runs reuse them." if is_kept else "To keep them, set NUMBA_CACHE_DIR to a writable folder."
            logging.getLogger("consilience").warning("Compiling kernels for this large job takes a moment. %s", later)

    def on_end(self, ended: Any) -> None:
        """Numba requires this method."""


_NOTICE = _Notice()
event.register("numba:compile", _NOTICE)


def _bitcast(source: Any, target: Any) -> Any:
    def typed(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typed)


_bits = _bitcast(numba.float64, numba.int64)
_float = _bitcast(numba.int64, numba.float64)

# ln 2 in two parts, so that an integer times the first is exact.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
# Adding this rounds a small float to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(1, 13))
_ATANH_SERIES = tuple(2 / n for n in range(3, 27, 2))
_SMALLEST_NORMAL = 2.0**-1022


@inline
def _polynomial(c: tuple[float, ...], x: float) -> float:
    """Sum twelve terms by Estrin's scheme, whose steps need not wait for each other as Horner's do."""
    x2 = x * x
    x4 = x2 * x2
    low = (c[0] + c[1] * x) + (c[2] + c[3] * x) * x2
    middle = (c[4] + c[5] * x) + (c[6] + c[7] * x) * x2
    high = (c[8] + c[9] * x) + (c[10] + c[11] * x) * x2
    return low + (middle + high * x4) * x4


@inline
def exp(x: float) -> float:
    """Return e**x for x below 709, to a relative 1e-15. Results below 1e-307 are 0."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = 1.0 + rest * _polynomial(_EXP_SERIES, rest)
    return 0.0 if x < -708.0 else series * _float((_bits(rounded) + 1023) << 52)


@inline
def log(x: float) -> float:
    """Return the natural logarithm of a finite x >= 0, to a relative 1e-15. The logarithm of 0 is -inf."""
    subnormal = x < _SMALLEST_NORMAL
    # Split x into 2**twos * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    shifted = _bits(x * 2.0**54 if subnormal else x) + (_bits(1.0) - _bits(math.sqrt(0.5)))
    mantissa = _float((shifted & (2**52 - 1)) + _bits(math.sqrt(0.5)))
    twos = _float(((shifted >> 52) & 2047) + _bits(_ROUNDER)) - (_ROUNDER + (1077.0 if subnormal else 1023.0))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = 2.0 + square * _polynomial(_ATANH_SERIES, square)
    return -np.inf if x == 0.0 else twos * _LN2_HIGH + (series * ratio + twos * _LN2_LOW)


@summing
def total_of(values: Floats) -> float:
    total = 0.0
    for at in range(len(values)):
        total += values[at]
    return total


@summing
def dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for at in range(len(a)):
        total += a[at] * b[at]
    return total


@inline
def largest(values: Floats) -> float:
    """Return the maximum, or `LOWEST_LOG` if all are -inf. Two running maxima shorten the dependency chain."""
    a = b = values[len(values) - 1] if values[len(values) - 1] > LOWEST_LOG else LOWEST_LOG
    for pair in range(len(values) // 2):
        a = values[2 * pair] if values[2 * pair] > a else a
        b = values[2 * pair + 1] if values[2 * pair + 1] > b else b
    return a if a > b else b
