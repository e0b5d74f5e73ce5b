"""The registry of classes that can be stored. Each declares its parts and their shapes where it is defined.

A shape names the axes of an array, as in "sources classes". A list has one axis, and an integer part gives the length
of an axis. A last word such as "<classes" means that the entries are positions on that axis, or -1. The axes "sources"
and "classes" have one length in the whole file. Any other axis has one length within a record and those nested in it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import numpy as np

_Class = TypeVar("_Class", bound=type)
_SHARED_AXES = ("sources", "classes")


class Record(NamedTuple):
    """How objects of one class are stored: as the named values that `parts` gives and `build` takes.

    `shapes` has each learned attribute, with its shape if it has one. `fits` checks what shapes cannot express.
    `apart` returns the parts whose classes differ from those of the rest of the file.
    """

    cls: type
    parts: Callable[[Any], dict[str, Any]]
    build: Callable[[dict[str, Any]], Any]
    shapes: Mapping[str, str] = {}
    fits: Callable[[Any], Any] = lambda _: True
    apart: Callable[[Any], Iterable[Any]] = lambda _: ()


#: Each record, under its name in a file.
RECORDS: dict[str, Record] = {}


def stored(
    record: str = "", fits: Callable[[Any], Any] = lambda _: True, /, **shapes: str
) -> Callable[[_Class], _Class]:
    """Register a dataclass to be stored whole. A field that an earlier format lacked takes its default."""

    def register(cls: Any) -> Any:
        names = [field.name for field in fields(cls)]
        RECORDS[record or cls.__name__] = Record(
            cls,
            lambda value: {name: getattr(value, name) for name in names},
            lambda parts: cls(**parts),
            dict.fromkeys(names, "") | shapes,
            fits,
        )
        return cls

    return register


def stored_estimator(fits: Callable[[Any], Any] = lambda _: True, /, **learned: str) -> Callable[[_Class], _Class]:
    """Register an estimator to be stored with its settings and its `learned` parts, each as `key="attribute: shape"`.

    It also keeps the learned parts of a base class that is stored.
    """

    def register(cls: Any) -> Any:
        cls._learned_parts = getattr(cls, "_learned_parts", {}) | learned
        specified = {key: text.partition(":") for key, text in cls._learned_parts.items()}
        attributes = {key: attribute for key, (attribute, _, _) in specified.items()}
        settings = list(signature(cls).parameters)

        def parts(estimator: Any) -> dict[str, Any]:
            keys = dict(zip(settings, settings, strict=True)) | attributes
            return {key: vars(estimator)[name] for key, name in keys.items() if name in vars(estimator)}

        def build(found: dict[str, Any]) -> Any:
            estimator = cls(**{name: found[name] for name in settings if name in found})
            vars(estimator).update({name: found[key] for key, name in attributes.items() if key in found})
            return estimator

        shapes = {attribute: shape for attribute, _, shape in specified.values()}
        RECORDS[cls.__name__] = Record(cls, parts, build, shapes, fits)
        return cls

    return register


def require_consistent(value: Any) -> None:
    """Refuse a restored object whose arrays do not fit each other. Kernels would read beyond their ends."""
    records = {record.cls: record for record in RECORDS.values()}
    apart = set[int]()

    def visit(value: Any, outer: dict[str, int], shared: dict[str, int]) -> None:
        if isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                visit(part, outer, {} if id(part) in apart else shared)
        elif record := records.get(type(value)):
            sizes = dict(outer)
            parts = {name: vars(value).get(name) for name in record.shapes}
            for name, part in parts.items():
                if (
                    part is not None
                    and record.shapes[name]
                    and not _has_shape(part, record.shapes[name], sizes, shared)
                ):
                    raise ValueError(f"the part {name!r} of its {record.cls.__name__} does not fit the others")
            apart.update(map(id, record.apart(value)))
            visit(parts, sizes, shared)
            if not record.fits(value):
                raise ValueError(f"the parts of its {record.cls.__name__} do not fit each other")

    visit(value, {}, {})


def _has_shape(part: Any, shape: str, sizes: dict[str, int], shared: dict[str, int]) -> bool:
    """Check a part against its shape. An axis takes its length from the first part that has it."""

    def length(axis: str, found: int) -> int:
        return int(axis) if axis.isdigit() else (shared if axis in _SHARED_AXES else sizes).setdefault(axis, found)

    axes, _, bound = shape.partition("<")
    found = part.shape if isinstance(part, np.ndarray) else (part,) if isinstance(part, int) else (len(part),)
    if len(found) != len(axes.split()) or found != tuple(map(length, axes.split(), found)):
        return False
    return not bound or are_positions(part, length(bound, 0))


def are_positions(values: Any, count: int) -> bool:
    """Return whether all `values` are integers from -1 to `count` - 1."""
    return bool(values.dtype.kind in "iu" and ((values >= -1) & (values < count)).all())
