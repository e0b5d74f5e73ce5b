"""The command line."""

from typing import Annotated

import typer
from rich.console import Console

from consilience import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"consilience {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """One decision from several classifiers, detectors or sensors."""


@app.command()
def demo() -> None:
    """Fuse four partial views of handwritten digits, with one missing or wrong. Needs no download."""
    from consilience.demo import run

    run(Console(highlight=False))
