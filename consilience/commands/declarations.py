"""Parse what the user declares on the command line: a table's format, a source's kind, or a Python object."""

import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import consilience as cs
from consilience.commands.options import Reading, by_key, split
from consilience.core.wording import listing, require_choice
from consilience.tables.cells import Dialect
from consilience.tables.formats import require_applicable
from consilience.tables.layouts import Request
from consilience.tables.spelling import name_key

_KINDS = "category", "answer", "measurement", "features", "scores", "logits", "likelihoods"
_SCALES: dict[str, Any] = {"scores": "probability", "logits": "logit", "likelihoods": "likelihood"}


def request_of(reading: Reading) -> Request:
    # The item of a log is its time, so --long may omit it. Any other item may be identified by several columns.
    long = split(reading.long)
    if reading.time and len(long) == 2:
        long = reading.time, *long
    if 0 < len(long) < 3:
        raise ValueError(f"--long is {reading.long!r}. Give three column names, such as item,worker,answer.")
    dialect = Dialect(
        encoding=reading.encoding,
        sheet=reading.sheet,
        header=split(reading.header),
        decimal=reading.decimal,
        missing=split(reading.missing),
        keep=split(reading.keep),
        case=reading.case,
    )
    require_applicable(dialect, reading.tables)
    return Request(
        reading.tables,
        identifier=reading.identifier,
        long=(",".join(long[:-2]), *long[-2:]) if long else (),
        ignore=split(reading.ignore),
        dialect=dialect,
        sequence=reading.sequence,
        time=reading.time,
        dates=reading.dates,
        transposed=reading.transpose,
    )


def source_kinds(texts: Sequence[str], ignored: Collection[str]) -> dict[str, "cs.Source"]:
    """Read every --kind. A source can have only one, and none if it is `ignored`."""
    kinds = by_key("--kind", texts, _source_kind)
    for name in kinds:
        if name_key(name) in map(name_key, ignored):
            raise ValueError(f"{name!r} is in both --kind and --ignore. Leave it out of one.")
    return kinds


def _source_kind(text: str) -> tuple[str, "cs.Source"]:
    """Read NAME=KIND or NAME=KIND:CLASS. The name in the first, and the class in the second, may hold a `=`."""
    name, _, kind = text.partition("=") if ":" in text.partition("=")[2] else text.rpartition("=")
    kind, colon, positive = kind.partition(":")
    if not name:
        raise ValueError(f"--kind is {text!r}. Give NAME=KIND, such as height=measurement.")
    require_choice(kind.lower(), _KINDS, f"The kind of {name!r}")
    if colon and kind.lower() not in _SCALES:
        raise ValueError(f"--kind is {text!r}, but only {listing(_SCALES)} take a class. Give {name}={kind}.")
    if colon and not positive:
        raise ValueError(f"--kind is {text!r}. Name a class after the colon, or leave the colon out.")
    if scale := _SCALES.get(kind.lower()):
        return name, cs.Scores(scale, positive=positive or None)
    return name, getattr(cs, kind.title())()


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def declared(reference: str, option: str, expected: type, noun: str) -> Any:
    """Import the object at file.py:name. The file becomes a module, so that its classes can be saved and loaded."""
    path = file_of(reference).resolve()
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(f"{option} is {reference!r}. Give {noun} in an existing Python file, as in mine.py:name.")
    sys.path.insert(0, str(path.parent))
    try:
        module = import_module(path.stem)
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"Python has another module called {path.stem}; rename the file")
        found = getattr(module, reference.rpartition(":")[2])
        found = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"{reference} failed with {type(error).__name__}: {error}") from error
    if not isinstance(found, expected):
        raise ValueError(f"{reference} is a {type(found).__name__}, but {noun} is needed.")
    return found
