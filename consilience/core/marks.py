"""A short fingerprint of an image reader's settings. It is a column of the reader's tables, so it survives joins."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

#: The column is called `_reader.<field>`. It is not a source.
MARK = "_reader"


def field_of(name: str, organs: Iterable[str]) -> str:
    """Name a reader's fingerprint column, so that the tables of readers with different sources can be joined."""
    return "_".join([name, *organs])


def mark_of(identity: Mapping[str, Any]) -> int:
    """Return a fingerprint of six digits, which even a spreadsheet or a float32 keeps exactly.

    >>> mark_of({"face": {"file": "a", "sha256": "01"}}) == mark_of({"face": {"sha256": "01", "file": "b"}})
    True
    """
    digest = hashlib.sha256(json.dumps(_normalised(identity), sort_keys=True).encode()).digest()
    return 100_000 + int.from_bytes(digest) % 900_000


def _normalised(value: Any) -> Any:
    """Normalise settings for hashing: weights count by their hash and not their file name, and 1 equals 1.0."""
    if isinstance(value, Mapping):
        return {name: _normalised(own) for name, own in value.items() if not (name == "file" and "sha256" in value)}
    if isinstance(value, list):
        return list(map(_normalised, value))
    return float(value) if isinstance(value, int) else value
