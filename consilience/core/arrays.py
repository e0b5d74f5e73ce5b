"""Small functions in the array API, which work alike for NumPy, torch and ndonnx."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.numerics import Array, Floats

# Up to this many edges, comparing with each is quicker than a binary search, whose branches are mispredicted.
_FEW_EDGES = 32


def converted(value: Any, convert: Callable[[str, Array], Any], name: str = "") -> Any:
    """Return a record with each of its arrays, however deep, replaced by `convert(name, array)`."""
    if is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: getattr(value, part.name) for part in fields(value)}
        return replace(value, **{key: converted(part, convert, f"{name}_{key}") for key, part in parts.items()})
    if isinstance(value, tuple):
        return tuple(converted(part, convert, f"{name}_{position}") for position, part in enumerate(value))
    return convert(name.removeprefix("_"), value) if isinstance(value, np.ndarray) else value


def like(values: Any, constant: Any) -> Any:
    """Convert a record of NumPy arrays to the array library of `values`. Outside NumPy, floats become float32."""
    if isinstance(values, np.ndarray):
        return constant
    xp = array_namespace(values)
    return converted(
        constant, lambda _, array: xp.asarray(array.astype(np.float32) if array.dtype.kind == "f" else array)
    )


def count_below(edges: Floats, values: Any) -> Any:
    """Count the sorted `edges` that are strictly below each of the `values`."""
    if isinstance(values, np.ndarray):
        if len(edges) > _FEW_EDGES or len(values) == 1:
            return edges.searchsorted(values)
        return (np.ascontiguousarray(values) > edges[:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)
    xp = array_namespace(values)
    return xp.sum(xp.astype(values[:, None] > like(values, np.append(edges, np.inf)), xp.int64), axis=1)


def clipped(values: Any, low: float, high: float = np.inf) -> Any:
    """Clip the values. For NumPy this calls the method, which is many times faster than the array API's wrapper."""
    if isinstance(values, np.ndarray):
        return values.clip(low, high)
    return array_namespace(values).clip(values, low, None if high == np.inf else high)


def safe_log(values: Any, least: float = 0.0) -> Any:
    """A logarithm whose value and gradient stay finite at 0."""
    xp = array_namespace(values)
    least = max(least, float(xp.finfo(values.dtype).smallest_normal))
    return xp.log(xp.where(values > least, values, least))


def log_softmax(logits: Any) -> Any:
    xp = array_namespace(logits)
    logits = logits - xp.max(logits, axis=-1, keepdims=True)
    return logits - xp.log(xp.sum(xp.exp(logits), axis=-1, keepdims=True))
