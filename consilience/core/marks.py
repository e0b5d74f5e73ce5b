"""A number that stands for an image reader. As a column of its tables, it survives joins and files."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

#: The column is called `_reader.<field>`. It is no source.
MARK = "_reader"


def field_of(name: str, organs: Iterable[str]) -> str:
    """Name a reader's mark, so that the tables of two readers with different sources can be joined."""
    return "_".join([name, *organs])


def mark_of(identity: Mapping[str, Any]) -> int:
    """Return six digits, which even a spreadsheet or a float32 keeps exactly.

    >>> mark_of({"face": {"file": "a", "sha256": "01"}}) == mark_of({"face": {"sha256": "01", "file": "b"}})
    True
    """
    digest = hashlib.sha256(json.dumps(_essence(identity), sort_keys=True).encode()).digest()
    return 100_000 + int.from_bytes(digest) % 900_000


def _essence(value: Any) -> Any:
    """A file of weights is known by its hash, not its name, and 1 is the same setting as 1.0."""
    if isinstance(value, Mapping):
        return {name: _essence(own) for name, own in value.items() if not (name == "file" and "sha256" in value)}
    if isinstance(value, list):
        return list(map(_essence, value))
    return float(value) if isinstance(value, int) else value
