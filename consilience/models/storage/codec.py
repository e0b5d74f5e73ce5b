"""Convert values to and from JSON. The contents of arrays are stored separately, in flat pools."""

from collections.abc import Collection, Mapping
from datetime import date
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.numerics import Array
from consilience.core.records import Record

_POOLS = {"floats": np.float64, "integers": np.int64, "bytes": np.uint8}


class Encoder:
    """Encodes plain data and the `records` as JSON values, and anything else with skops."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = {record.cls: (name, record) for name, record in records.items()}
        self._pools: dict[str, list[Array]] = {name: [np.empty(0, dtype)] for name, dtype in _POOLS.items()}
        self._sizes = dict.fromkeys(_POOLS, 0)

    def pools(self) -> dict[str, Array]:
        return {name: np.concatenate(parts) for name, parts in self._pools.items()}

    def encode(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in self._records:
            name, record = self._records[type(value)]
            return {"record": name, "parts": {key: self.encode(part) for key, part in record.parts(value).items()}}
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, tuple | range):
            return {"tuple": list(map(self.encode, value))}
        if isinstance(value, Mapping | pd.Series):
            return {"mapping": [[self.encode(key), self.encode(part)] for key, part in value.items()]}
        if isinstance(value, date | np.datetime64):
            return {"time": pd.Timestamp(value).isoformat(), "day": type(value) is date}
        if isinstance(value, bytes):
            return {"bytes": self.encode(np.frombuffer(value, np.uint8))}
        if isinstance(value, np.ndarray | pd.Index | xr.DataArray):
            return self.encode(value.to_series()) if isinstance(value, xr.DataArray) else self._array(np.asarray(value))
        return {"skops": self.encode(_dumped(value))}

    def _array(self, array: Array) -> Any:
        head = {"array": array.dtype.str, "shape": list(array.shape)}
        if array.dtype.kind in "OUS":
            return head | {"items": list(map(self.encode, array.ravel().tolist()))}
        pool = "floats" if array.dtype.kind == "f" else "bytes" if array.dtype.str in ("|u1", "|b1") else "integers"
        # Memory order affects rounding in BLAS, so it is stored to reproduce answers bit for bit.
        order: Any = "F" if np.isfortran(array) else "C"
        self._pools[pool].append(array.ravel(order).astype(_POOLS[pool]))
        self._sizes[pool] += array.size
        return head | {"pool": pool, "start": self._sizes[pool] - array.size, "order": order}


class Decoder:
    """Decodes plain data, the `records`, and the types that skops knows to be safe or the user has `trusted`."""

    def __init__(self, records: Mapping[str, Record], pools: Mapping[str, Array], trusted: Collection[str]) -> None:
        self._records = records
        self._pools = pools
        self._trusted = list(trusted)

    def untrusted(self, value: Any) -> set[str]:
        """List the types that need the user's consent, without building anything."""
        if isinstance(value, dict) and "skops" in value:
            from skops.io import get_untrusted_types

            return set(get_untrusted_types(data=self.decode(value["skops"]))).difference(self._trusted)
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return set().union(*map(self.untrusted, parts))

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return list(map(self.decode, value))
            case {"record": name, "parts": parts}:
                return self._records[name].build({key: self.decode(part) for key, part in parts.items()})
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"mapping": pairs}:
                return {self.decode(key): self.decode(part) for key, part in pairs}
            case {"time": text, "day": day}:
                return pd.Timestamp(text).date() if day else pd.Timestamp(text)
            case {"bytes": array}:
                return self.decode(array).tobytes()
            case {"array": dtype, "shape": shape, "items": items}:
                return np.fromiter(map(self.decode, items), object, len(items)).astype(dtype).reshape(shape)
            case {"array": dtype, "shape": shape, "pool": pool, "start": start, "order": order}:
                return self._pools[pool][start : start + prod(shape)].astype(dtype).reshape(shape, order=order)
            case {"skops": data}:
                from skops.io import loads

                return loads(self.decode(data), trusted=self._trusted)
        return value


def _dumped(value: Any) -> bytes:
    """Serialise a value with skops, and check at once that it can be read back."""
    from zipfile import ZIP_DEFLATED

    from skops.io import dumps, get_untrusted_types, loads

    try:
        data = dumps(value, compression=ZIP_DEFLATED)
        loads(data, trusted=get_untrusted_types(data=data))
    except (AttributeError, ImportError, TypeError) as error:
        raise ValueError(
            f"{value!r} cannot be saved ({error}). A class or function must be defined at the top of a module."
        ) from error
    return data
