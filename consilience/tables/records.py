"""Read JSON and JSON Lines. A nested record gives dotted columns, and a list gives a column for each position."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from consilience.tables.headers import Expected
from consilience.tables.spelling import NESTED

#: The most characters in a JSON file and in a line of JSON Lines, the deepest nesting, and the most columns.
MOST_CHARACTERS, MOST_IN_A_LINE, MOST_DEPTH, MOST_COLUMNS = 2**27, 2**22, 32, 20_000
_TOO_DEEP = f"It is nested more than {MOST_DEPTH} levels deep, which is the limit."

Record = dict[str, Any]


def read_json(opened: Callable[[], Any], head: str, path: Path, expected: Expected, cells: int) -> Iterator[Any]:
    """Yield chunks of about `cells` cells. A record may omit any column, so a first pass collects them all."""
    seems_lines = re.match(r"\s*\{.*\}[ \t\r]*\n\s*\{", head) or re.search(r"(?i)\.(jsonl|ndjson)", path.name)
    has_lines = seems_lines and not re.match(r"\s*\[", head)
    is_named = cache(expected)

    def rows() -> Iterator[Record]:
        number = 0
        try:
            with opened() as file:
                lines = iter(partial(file.readline, MOST_IN_A_LINE + 1), "")
                for number, entry in enumerate(lines if has_lines else _document(file, is_named), 1):  # noqa: B007
                    if has_lines and len(entry) > MOST_IN_A_LINE:
                        raise ValueError(f"It has more than {MOST_IN_A_LINE:,} characters, which is the limit.")
                    if not (has_lines and (entry.isspace() or entry.startswith("```"))):
                        yield from _rows(json.loads(entry) if has_lines else entry, is_named)
        except (ValueError, RecursionError) as error:
            if isinstance(error, UnicodeError):
                raise
            cause = _TOO_DEEP if isinstance(error, RecursionError) else error
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error}, near {error.doc[max(error.pos - 15, 0) : error.pos + 15]!r}."
            raise ValueError(f"{f'Row {number} of ' if number else ''}{path} is not a table in JSON: {cause}") from None

    names: Record = {}
    for row in rows():
        names |= row
        if len(names) > MOST_COLUMNS:
            raise ValueError(f"{path} has more than {MOST_COLUMNS:,} columns, which is the limit.")
    again, done = rows(), 0
    while names and (chunk := list(islice(again, cells // max(len(names), 8) + 1))):
        frame = pd.DataFrame({name: _column([row.get(name) for row in chunk]) for name in names})
        yield frame.set_axis(pd.RangeIndex(done + 1, (done := done + len(chunk)) + 1))


def _column(values: list[Any]) -> Any:
    """Before version 3, pandas refuses an integer beyond 64 bits, such as a long id, unless it is an object."""
    try:
        return pd.array(values)
    except OverflowError:
        return pd.array(values, dtype=object)


def _document(file: Any, is_named: Expected) -> list[Any]:
    """Return the records of a list, of an object's one list, or of an object by column or by id."""
    if len(text := file.read(MOST_CHARACTERS + 1)) > MOST_CHARACTERS:
        raise ValueError(f"It has more than {MOST_CHARACTERS:,} characters, which is the limit. Use JSON Lines.")
    if not isinstance(whole := json.loads(re.sub(r"(?m)^```.*", "", text)), dict):
        return whole if isinstance(whole, list) else [whole]
    tables = [own for own in whole.values() if isinstance(own, list) and own and isinstance(own[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if all(isinstance(own, list) for own in whole.values()) and len(set(map(len, whole.values()))) == 1:
        whole = {name: dict(enumerate(own)) for name, own in whole.items()}
    if not all(isinstance(own, dict) for own in whole.values()):
        return [whole if any(map(is_named, whole)) else None]
    # The outer keys are row ids if they outnumber the inner keys, and otherwise column names.
    inner: dict[Any, Record] = {key: {} for own in whole.values() for key in own}
    if len(whole) >= len(inner) and not any(map(is_named, whole)):
        return [{"row": key} | own for key, own in whole.items()]
    for name, own in whole.items():
        for key, value in own.items():
            inner[key][name] = value
    return [own | {"row": key} for key, own in inner.items()]


def _rows(record: Any, is_named: Expected) -> list[Record]:
    """Flatten a record to one row or, if the user has named the fields of a list in it, to a row for each element."""
    if not isinstance(record, dict):
        raise ValueError('Give a record for each row, such as {"id": 1, "judge": "pass"}.')
    row = _flat(record, "", {})
    for name in [name for name, value in record.items() if type(value) is list and value and type(value[0]) is dict]:
        if any(map(is_named, _flat(record[name][0], f"{name}.", {}))):
            return [_flat(record | {name: own}, "", {}) for own in record[name]]
    return [row]


def _flat(record: Record, prefix: str, row: Record, depth: int = 1) -> Record:
    if depth > MOST_DEPTH:
        raise ValueError(_TOO_DEEP)
    for key, value in record.items():
        if type(value) is list:
            has_records = len(value) > 1 and type(value[0]) is dict
            value = NESTED if has_records else {f"#{at}": own for at, own in enumerate(value[: MOST_COLUMNS + 1])}
        if type(value) is dict:
            _flat(value, f"{prefix}{key}.", row, depth + 1)
        elif value is not None:
            row[prefix + key] = value
    return row
