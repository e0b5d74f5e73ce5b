"""Check that a table comes from the same image reader as a model's training table.

A table describes its reader twice: in full in `DataFrame.attrs`, and as a hash (a mark) in a column, which survives
joins and files.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.marks import MARK, field_of, mark_of

_MEND = "Use the same detectors and settings, or fit again."


def recorded_reader(X: Any) -> dict[str, Any] | None:
    """Return the reader's description, or only its `marks` if the table has lost that, or None if it has neither."""
    record = X.attrs.get("reader") if isinstance(X, pd.DataFrame) else None
    marks = dict[str, int]()
    # A lazy table is skipped, because reading its marks would compute it a second time.
    headers: Any = () if hasattr(type(X), "collect") else getattr(X, "columns", ())
    for header in headers.tolist() if isinstance(headers, pd.Index) else headers:
        if isinstance(header, str) and header.startswith(f"{MARK}."):
            values = np.asarray(X[header], dtype=float)
            if len(found := np.unique(values[~np.isnan(values)])) > 1:
                raise ValueError(f"The rows of X come from different image readers. {_MEND}")
            marks |= {header.removeprefix(f"{MARK}."): int(mark) for mark in found}
    return record if not marks or (record and _marks(record) == marks) else {"marks": marks}


def require_same_reader(fitted: Mapping[str, Any] | None, given: Mapping[str, Any] | None) -> None:
    if not (fitted and given):
        return
    if "marks" in fitted or "marks" in given:
        old, new = _marks(fitted), _marks(given)
        if not (shared := old.keys() & new.keys()) or any(old[name] != new[name] for name in shared):
            raise ValueError(f"This model was fitted with another image reader, as the column {MARK} shows. {_MEND}")
    elif difference := first_difference(fitted, given):
        raise ValueError(
            "This model was fitted with another image reader: {} was {!r}, and is now {!r}. ".format(*difference)
            + _MEND
        )


def _marks(record: Mapping[str, Any]) -> dict[str, int]:
    return record.get("marks") or {field_of(record["name"], record.get("organs", ())): mark_of(record)}


def first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """Return the name and both values of a setting that differs. Weight files are compared by hash, not by name.

    >>> first_difference({"face": {"file": "a", "sha256": "01"}}, {"face": {"file": "b", "sha256": "02"}})
    ('face sha256', '01', '02')
    """
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            if inner := first_difference(was, now):
                return f"{name} {inner[0]}", *inner[1:]
        elif was != now and not (name == "file" and "sha256" in old):
            return name, was, now
    return None
