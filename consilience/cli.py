"""The command line. It only reads the arguments, so that --help need not wait for the engines to load."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
        "or one file for each source, to be joined by id.",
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
        except (MemoryError, OSError, TypeError, ValueError) as error:
            typer.echo(f"Error: {' '.join(str(error).split()) or type(error).__name__}", err=True)
            raise typer.Exit(1) from None


def _split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _request(tables: list[Path], identifier: str | None, long: str, ignore: str, missing: str, **dialect: Any) -> Any:
    from consilience.tables.formats import Dialect
    from consilience.tables.reading import Request

    if len(_split(long)) not in (0, 3):
        raise ValueError(f"--long is {long!r}. Give three column names, such as item,worker,answer.")
    return Request(tables, identifier, _split(long), _split(ignore), Dialect(missing=_split(missing), **dialect))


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
        from consilience.demo import run, write_report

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
        from consilience import commands

        request = _request(
            tables,
            identifier,
            long,
            ignore,
            missing,
            keep=_split(keep),
            decimal=decimal,
            encoding=encoding,
            sheet=sheet,
        )
        commands.fit(request, output, target, group, engine, kind or [], model, _consoles())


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
        from consilience import commands

        request = _request(tables, identifier, long, ignore, missing, decimal=decimal, encoding=encoding, sheet=sheet)
        commands.predict(model, request, output, top, _split(trust), _consoles()[1])


@app.command()
def evaluate(
    tables: Tables,
    target: Annotated[str, Option(metavar="COLUMN", help="The true class.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write results.nc and report.html.")],
    identifier: Id = None,
    group: Group = None,
    folds: Annotated[int, Option(min=2, help="The number of folds, or of groups if those are fewer.")] = 5,
    kind: Kind = None,
    model: Declared = None,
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
        from consilience import commands

        request = _request(
            tables,
            identifier,
            long,
            ignore,
            missing,
            keep=_split(keep),
            decimal=decimal,
            encoding=encoding,
            sheet=sheet,
        )
        commands.evaluate(request, output, target, group, kind or [], model, folds, _consoles())


@app.command()
def show(model: Model, trust: Trust = "") -> None:
    """Describe a saved model, graph or result."""
    with _plain_messages():
        from consilience import commands

        commands.show(model, _split(trust), _consoles()[0])
