"""The record, in a table's attributes, of the image reader that made it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd


def recorded_reader(X: Any) -> dict[str, Any] | None:
    return X.attrs.get("reader") if isinstance(X, pd.DataFrame) else None


def require_same_reader(fitted: Mapping[str, Any] | None, given: Mapping[str, Any] | None) -> None:
    if fitted and given and (difference := first_difference(fitted, given)):
        raise ValueError(
            "This model was fitted with another image reader: {} was {!r}, and is now {!r}. Use the same "
            "detectors and settings, or fit again.".format(*difference)
        )


def first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """Return the name and both values of a setting that differs. A file of weights is known by its hash, not its name.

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
