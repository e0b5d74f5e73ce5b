"""The options of the commands, in groups. A field added to a group reaches every command that takes the group."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


@dataclass(frozen=True)
class Reading:
    """The input files, and the options that describe their format."""

    tables: Annotated[
        list[Path],
        Argument(
            metavar="TABLE...",
            help="A CSV, JSON, JSON Lines, Parquet, Excel, NumPy or netCDF table with the columns NAME or "
            "NAME.FIELD for each source; or one file for each source, to be joined by id or by --time. "
            "For images: a manifest, a folder, or the files.",
        ),
    ]
    identifier: Annotated[
        str | None,
        Option("--id", metavar="COLUMN,...", help="The columns that identify a row. Usually detected."),
    ] = None
    long: Annotated[
        str, Option(metavar="ITEM,SOURCE,ANSWER", help="Long format: one answer per row, in these columns.")
    ] = ""
    transpose: Annotated[
        bool, Option("--transpose", help="The table has a row for each rater, and a column for each item.")
    ] = False
    sequence: Annotated[
        str | None, Option(metavar="COLUMN", help="The recording that each row belongs to. Its rows are in time order.")
    ] = None
    time: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Each row's time: a number, a date, a time of day, or both. Files are merged by it."
        ),
    ] = None
    dates: Annotated[
        Literal["day-first", "month-first"] | None, Option(help="How to read an ambiguous date such as 01/02/2024.")
    ] = None
    ignore: Annotated[str, Option(metavar="COLUMN,...", help="Columns to leave out, in any file.")] = ""
    header: Annotated[str, Option(metavar="NAME,...", help="The names of the columns, for a file without any.")] = ""
    missing: Annotated[str, Option(metavar="WORD,...", help="More markers of a missing value, such as -999.")] = ""
    keep: Annotated[str, Option(metavar="WORD,...", help="Words, such as NA, to keep as real values.")] = ""
    case: Annotated[
        Literal["matters", "ignored"] | None, Option(help="Whether values such as AA and Aa are different.")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal mark, if it is ambiguous.")] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text encoding, unless UTF-8, UTF-16 or Windows-1252.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet to read from a workbook.")] = None


@dataclass(frozen=True)
class Learning:
    """The options that say what to learn, and with which model."""

    target: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="The true class or number; cells may be empty. Without it, the fit is unsupervised."
        ),
    ] = None
    classes: Annotated[
        str, Option(metavar="CLASS,...", help="All the classes in order. By default, those in the labels.")
    ] = ""
    hierarchy: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table with a column for each level of the classes, such as family and species."),
    ] = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="A batch, site or subject, whose rows are held out together.")
    ] = None
    weight: Annotated[
        str | None, Option(metavar="COLUMN", help="The sample weight: how many rows each row counts as.")
    ] = None
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=KIND",
            help="Read a source as category, answer, measurement, features, scores, logits or likelihoods; "
            "scores:CLASS for a detector's single score. May be repeated.",
        ),
    ] = None
    engine: Annotated[
        Literal["bayes", "belief", "number"] | None,
        Option(help="Bayes' rule (the default) or belief functions for a class; number for a numeric target."),
    ] = None
    model: Annotated[str | None, Option(metavar="FILE.py:NAME", help="Fit a fusion that is declared in Python.")] = None
    preset: Annotated[Literal["published"] | None, Option(help="With --read, use the model of the publication.")] = None


@dataclass(frozen=True)
class Images:
    """How to read a table that lists images."""

    read: Annotated[
        str | None,
        Option(
            metavar="documents|leaves|plants", help="The table lists images. FILE.py:NAME names a reader of your own."
        ),
    ] = None
    models: Annotated[
        Path | None,
        Option(metavar="DIR", help="The detectors' weights, or for plants a network. By default, CONSILIENCE_MODELS."),
    ] = None
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Save each image here, with the detections drawn on it.")
    ] = None


@dataclass(frozen=True)
class Answering:
    """The options that say how to decide, and what to write."""

    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .csv, .xlsx, .json or .jsonl, or a .nc for the whole result."),
    ] = None
    carry: Annotated[str, Option(metavar="COLUMN,...|all", help="Columns to copy to the answers.")] = ""
    top: Annotated[int | None, Option(min=1, metavar="N", help="Also list the N most probable classes.")] = None
    threshold: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=P", help="Decide this class if and only if its probability is at least P. May be repeated."
        ),
    ] = None
    cost: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=COST",
            help="The cost of missing a class, or TRUE:DECIDED=COST of one mistake. Others cost 1. May be repeated.",
        ),
    ] = None
    abstain: Annotated[
        float | None,
        Option(min=0, metavar="COST", help="The cost of abstaining: 0.1 abstains below 90% confidence."),
    ] = None
    coverage: Annotated[
        float | None,
        Option(
            metavar="LEVEL",
            help="Also list prediction sets that hold the true class with this probability. "
            "For a number, the interval's level; by default 0.9.",
        ),
    ] = None
    by_class: Annotated[bool, Option("--by-class", help="Keep that coverage in each class, even a rare one.")] = False
    look_ahead: Annotated[
        bool,
        Option(
            help="In recordings, smooth: use later rows too. Otherwise filter, which streams a table of any length."
        ),
    ] = True


@dataclass(frozen=True)
class Adapting:
    """The options that adapt a model to the table on which it predicts."""

    adapt: Annotated[
        bool,
        Option("--adapt", help="First adapt the model to this table, for sensor drift or label shift."),
    ] = False
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="With --adapt or --to-label: the true class, where it is known.")
    ] = None
    to_label: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Rank the N rows whose labels would help --adapt most, in the column to_label."
        ),
    ] = None
    save: Annotated[
        Path | None, Option(metavar="MODEL.nc", help="With --adapt: save the adapted model, for the next batch.")
    ] = None


def by_key(option: str, texts: Iterable[str], read: Callable[[str], tuple[Any, Any]]) -> dict[Any, Any]:
    """Parse each use of a repeatable option into a key and a value with `read`. Refuse conflicting uses of a key."""
    values, first_texts = {}, dict[Any, str]()
    for text in texts:
        key, value = read(text)
        if first_texts.setdefault(key, text) != text:
            raise ValueError(f"{option} is both {first_texts[key]!r} and {text!r}. Give only one of them.")
        values[key] = value
    return values


def split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of a command into options for Typer, and reassemble it for the call."""
    own = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})  # type: ignore[operator]
        command(**given)

    flat = [one.replace(kind=one.KEYWORD_ONLY) for name in own for one in fields.get(name, {name: own[name]}).values()]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in flat}
    return run
