"""The command line. It only reads the arguments, so that --help need not wait for the engines to load."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from typer import Argument, Option

from consilience import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Tables = Annotated[
    list[Path],
    Argument(
        metavar="TABLE...",
        help="A CSV, TSV, Parquet, Excel or netCDF table with the columns NAME or NAME.FIELD for each source; "
        "or one file for each source, to be joined by id. For images: a manifest, a folder, or the files.",
    ),
]
Model = Annotated[Path, Argument(help="A file that `consilience fit` or `save` wrote.")]
Id = Annotated[
    str | None, Option("--id", metavar="COLUMN", help="The column that names each row. Usually found by itself.")
]
Long = Annotated[str, Option(metavar="ITEM,SOURCE,ANSWER", help="The table has one answer a row, in these columns.")]
Ignore = Annotated[str, Option(metavar="COLUMN,...", help="Columns that are no source.")]
Missing = Annotated[str, Option(metavar="WORD,...", help="More ways of writing a missing value, such as -999.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help="'.' or ',', where the numbers leave it in doubt.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="For text in other than UTF-8, UTF-16 or Windows-1252.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook that has several tables.")]
Trust = Annotated[str, Option(metavar="TYPE,...", help="Types in the model that you consent to load.")]
Kind = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=KIND",
        help="Read a source as category, measurement, features, scores, logits or likelihoods; "
        "scores:CLASS for a detector's single score. May be repeated.",
    ),
]
Declared = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Fit a fusion that is declared in Python.")]
Group = Annotated[
    str | None, Option(metavar="COLUMN", help="A batch, site or subject, whose rows are held out together.")
]
Keep = Annotated[str, Option(metavar="WORD,...", help="Words such as None that are values, and not missing.")]
Read = Annotated[
    str | None,
    Option(metavar="documents|leaves", help="The table lists images. FILE.py:NAME names a reader of your own."),
]
Models = Annotated[Path | None, Option(metavar="DIR", help="The detectors' weights. By default, CONSILIENCE_MODELS.")]
Pictures = Annotated[Path | None, Option(metavar="DIR", help="Draw what was detected over each image, there.")]
Preset = Annotated[Literal["published"] | None, Option(help="With --read, use the model of the publication.")]


def _consoles() -> tuple[Console, Console]:
    plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
    return Console(**plain), Console(stderr=True, **plain)


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Print each warning once, and any error that the user can mend, on one line each."""
    shown: set[str] = set()

    def warn(message: Any, *_: Any, **__: Any) -> None:
        # A long file is read in runs, which differ only in their counts and rows.
        if (topic := "".join(letter for letter in str(message) if not letter.isdigit())) not in shown:
            shown.add(topic)
            typer.echo(f"Warning: {' '.join(str(message).split())}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = warn
        try:
            yield
        except BrokenPipeError:
            raise
        except (MemoryError, ModuleNotFoundError, OSError, TypeError, ValueError) as error:
            typer.echo(f"Error: {' '.join(str(error).split()) or type(error).__name__}", err=True)
            raise typer.Exit(1) from None


def _split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _gathered(cls: Any, given: dict[str, Any]) -> Any:
    """Fill a dataclass from those of a command's arguments that have the names of its fields."""
    return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})


def _request(given: dict[str, Any]) -> Any:
    from consilience.tables.formats import Dialect
    from consilience.tables.reading import Request

    lists = {name: _split(given.get(name, "")) for name in ("long", "ignore", "missing", "keep")}
    if len(lists["long"]) not in (0, 3):
        raise ValueError(f"--long is {given['long']!r}. Give three column names, such as item,worker,answer.")
    return Request(
        given["tables"], given["identifier"], lists["long"], lists["ignore"], _gathered(Dialect, given | lists)
    )


def _training(given: dict[str, Any]) -> tuple[Any, Any, Any]:
    from consilience.commands.images import ImageOptions
    from consilience.commands.training import Plan

    return _request(given), _gathered(Plan, given), _gathered(ImageOptions, given)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"consilience {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """One decision from several classifiers, detectors or sensors."""


@app.command()
def demo(
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Also write a report there.")] = None,
) -> None:
    """Fuse four partial views of handwritten digits. Needs no download."""
    with _plain_messages():
        from consilience.commands.demo import run, write_report

        run(Console(highlight=False))
        if output is not None:
            write_report(output, Console(highlight=False))


@app.command()
def fit(
    tables: Tables,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")],
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="The true class. Without it, the sources' agreement is learned from.")
    ] = None,
    identifier: Id = None,
    engine: Annotated[Literal["bayes", "belief"] | None, Option(help="By default, bayes.")] = None,
    kind: Kind = None,
    model: Declared = None,
    group: Group = None,
    read: Read = None,
    preset: Preset = None,
    models: Models = None,
    pictures: Pictures = None,
    long: Long = "",
    ignore: Ignore = "",
    missing: Missing = "",
    keep: Keep = "",
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Learn how far to trust each source in a table, and save the model.

    Example: consilience fit trees.csv --target species -o model.nc
    """
    with _plain_messages():
        from consilience.commands import training

        training.fit(*_training(locals()), output, *_consoles())


@app.command()
def predict(
    model: Model,
    tables: Tables,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .csv, or a .nc for the whole result. By default, print CSV."),
    ] = None,
    top: Annotated[int | None, Option(min=1, metavar="N", help="Also list the N most probable classes.")] = None,
    identifier: Id = None,
    read: Read = None,
    models: Models = None,
    pictures: Pictures = None,
    long: Long = "",
    ignore: Ignore = "",
    missing: Missing = "",
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    trust: Trust = "",
) -> None:
    """Fuse each row of a table with a saved model.

    Example: consilience predict model.nc new.csv -o answers.csv
    """
    with _plain_messages():
        from consilience.commands import prediction
        from consilience.commands.images import ImageOptions

        images = ImageOptions(read, models, pictures)
        prediction.predict(model, _split(trust), _request(locals()), images, output, top, _consoles()[1])


@app.command()
def evaluate(
    tables: Tables,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write results.nc and report.html.")],
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="The true class. A folder of images needs none.")
    ] = None,
    identifier: Id = None,
    group: Group = None,
    folds: Annotated[int, Option(min=2, help="The number of folds, or of groups if those are fewer.")] = 5,
    kind: Kind = None,
    model: Declared = None,
    read: Read = None,
    preset: Preset = None,
    models: Models = None,
    pictures: Pictures = None,
    long: Long = "",
    ignore: Ignore = "",
    missing: Missing = "",
    keep: Keep = "",
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Find which fusion suits a table, how it fails, and which source can be dropped.

    Example: consilience evaluate trees.csv --target species -o report
    """
    with _plain_messages():
        from consilience.commands import training

        training.evaluate(*_training(locals()), output, folds, *_consoles())


@app.command()
def show(model: Model, trust: Trust = "") -> None:
    """Describe a saved model, graph or result."""
    with _plain_messages():
        from consilience.commands import showing

        showing.show(model, _split(trust), _consoles()[0])
