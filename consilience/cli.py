"""The command line. This module only parses arguments, so that --help does not wait for the library to load."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from consilience import __version__
from consilience.commands.options import Adapting, Answering, Images, Learning, Reading, split, with_groups
from consilience.commands.terminal import terminal

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[Path, Argument(help="A file written by `consilience fit` or by `cs.save`.")]
Trust = Annotated[str, Option(metavar="TYPE,...", help="Third-party types in the file that you allow to be loaded.")]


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
    """Fuse several classifiers, detectors, sensors or raters into one decision."""


@app.command()
def demo(
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Also write an HTML report.")] = None,
) -> None:
    """Fuse four partial views of handwritten digits. Needs no download."""
    with terminal() as screen:
        from consilience.commands.demo import run, write_report

        run(screen.out)
        if output is not None:
            write_report(output, screen.out)


@app.command()
@with_groups
def fit(
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")],
    learning: Learning,
    reading: Reading,
    images: Images,
) -> None:
    """Learn the reliability of each source in a table, and save the model.

    Example: consilience fit trees.csv --target species -o model.nc
    """
    with terminal() as screen:
        from consilience.commands import training

        training.fit(reading, learning, images, output, screen)


@app.command()
@with_groups
def predict(
    model: Model, answering: Answering, adapting: Adapting, reading: Reading, images: Images, trust: Trust = ""
) -> None:
    """Fuse each row of a table with a saved model.

    Example: consilience predict model.nc new.csv -o answers.csv
    """
    with terminal() as screen:
        from consilience.commands import prediction

        prediction.predict(model, split(trust), reading, images, answering, adapting, screen)


@app.command()
@with_groups
def fuse(answering: Answering, learning: Learning, reading: Reading) -> None:
    """Fit and predict in one step, with no model file. Labels are optional.

    Example: consilience fuse forest.csv network.csv boosting.csv -o answers.csv
    """
    with terminal() as screen:
        from consilience.commands import fusing

        fusing.fuse(reading, learning, answering, screen)


@app.command()
@with_groups
def evaluate(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write the report and its figures.")],
    learning: Learning,
    reading: Reading,
    images: Images,
    folds: Annotated[int, Option(min=2, help="The number of cross-validation folds; at most one for each group.")] = 5,
    prices: Annotated[Path | None, Option(metavar="FILE", help="A table of each source and its price.")] = None,
) -> None:
    """Cross-validate the fusions on a table, test them with faulty sources, and write an HTML report.

    Without --target, the report is about the raters: their accuracy by class, who is guessing, and which items are
    uncertain.

    Example: consilience evaluate trees.csv --target species -o report
    """
    with terminal() as screen:
        from consilience.commands import evaluation

        evaluation.evaluate(reading, learning, images, output, folds, prices, screen)


@app.command()
def export(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.onnx", help="Where to write the file.")],
    trust: Trust = "",
    models: Annotated[Path | None, Option(metavar="DIR", help="The image network's weights, as in fit.")] = None,
    allow_small_classes: Annotated[
        bool,
        Option("--allow-small-classes", help="Export classes with fewer than five rows, which may reveal those rows."),
    ] = False,
    allow_rare_values: Annotated[
        bool,
        Option("--allow-rare-values", help="Keep categories seen in fewer than five rows, instead of pooling them."),
    ] = False,
) -> None:
    """Write a saved model as an ONNX file, which runs without Python.

    Example: consilience export model.nc -o model.onnx
    """
    with terminal() as screen:
        from consilience.commands import exporting

        allowed = {"allow_small_classes": allow_small_classes, "allow_rare_values": allow_rare_values}
        exporting.export(model, split(trust), output, screen, models=models, **allowed)


@app.command()
def show(model: Model, trust: Trust = "") -> None:
    """Describe a saved model, graph or result."""
    with terminal() as screen:
        from consilience.commands import showing

        showing.show(model, split(trust), screen)
