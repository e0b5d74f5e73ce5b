"""What the user declares on the command line: a table's form, a source's kind, or an object in a Python file."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import consilience as cs
from consilience.commands.options import Reading, split
from consilience.core.wording import require_choice
from consilience.tables.cells import Dialect
from consilience.tables.layouts import Request

_KINDS = "category", "answer", "measurement", "features", "scores", "logits", "likelihoods"
_SCALES: dict[str, Any] = {"scores": "probability", "logits": "logit", "likelihoods": "likelihood"}


def request_of(reading: Reading) -> Request:
    if len(split(reading.long)) not in (0, 3):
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
    return Request(
        reading.tables,
        identifier=reading.identifier,
        long=split(reading.long),
        ignore=split(reading.ignore),
        dialect=dialect,
        sequence=reading.sequence,
        time=reading.time,
        dates=reading.dates,
    )


def source_kind(text: str) -> tuple[str, "cs.Source"]:
    """Read NAME=KIND or NAME=KIND:CLASS. The name in the first, and the class in the second, may hold a `=`."""
    name, _, kind = text.partition("=") if ":" in text.partition("=")[2] else text.rpartition("=")
    kind, _, positive = kind.partition(":")
    if not name:
        raise ValueError(f"--kind is {text!r}. Give NAME=KIND, such as height=measurement.")
    require_choice(kind.lower(), _KINDS, f"The kind of {name!r}")
    if scale := _SCALES.get(kind.lower()):
        return name, cs.Scores(scale, positive=positive or None)
    return name, getattr(cs, kind.title())()


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def declared(reference: str, option: str, expected: type, noun: str) -> Any:
    """Import file.py:name. It becomes a module of that name, so that its classes can be saved and found again."""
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
