"""The option --read: choose an image reader, run it on the listed images, and report those that failed."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import Console

from consilience.commands.declarations import declared
from consilience.commands.options import Images
from consilience.commands.pictures import Sketches

if TYPE_CHECKING:
    from consilience.detectors.reader import Findings, ImageReader


def chosen_reader(images: Images) -> "ImageReader":
    """Return the built-in reader that --read names, or the user's own from a Python file."""
    from consilience.detectors import DocumentReader, ImageReader, LeafReader, PlantReader

    built_in: dict[str, Any] = {"documents": DocumentReader, "leaves": LeafReader, "plants": PlantReader}
    known = built_in.get(str(images.read).lower())
    noun = "'documents', 'leaves', 'plants' or an image reader"
    reader = known() if known else declared(str(images.read), "--read", ImageReader, noun)
    return reader.set_params(models=images.models) if images.models and "models" in reader.get_params() else reader


def refuse_image_options(images: Images) -> None:
    if images.models or images.pictures:
        raise ValueError("--models and --pictures go with images. Add --read documents, leaves or plants.")


def read_images(reader: "ImageReader", files: pd.DataFrame, sketches: Sketches | None, console: Console) -> "Findings":
    if sketches is not None:
        sketches.expect(files)
    findings = reader.set_params(progress=console.is_terminal).read(files, drawn=sketches.keep if sketches else None)
    for row, problem in findings.problems[findings.problems != ""].items():
        console.print(f"Warning: row {row}: {problem}")
    return findings
