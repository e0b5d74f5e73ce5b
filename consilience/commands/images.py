"""What --read does: choose a reader, run it over the listed images, and say which failed."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import Console

from consilience.commands.declarations import declared
from consilience.commands.options import Images
from consilience.commands.pictures import Sketches

if TYPE_CHECKING:
    from consilience.detectors.reader import Findings, ImageReader


class ImageOptions(Images):
    """The options, with what follows from them. That is kept from `options`, which must load at once for --help."""

    def reader(self) -> "ImageReader":
        from consilience.detectors import DocumentReader, ImageReader, LeafReader, PlantReader

        built_in: dict[str, Any] = {"documents": DocumentReader, "leaves": LeafReader, "plants": PlantReader}
        known = built_in.get(str(self.read).lower())
        noun = "'documents', 'leaves', 'plants' or an image reader"
        reader = known() if known else declared(str(self.read), "--read", ImageReader, noun)
        return reader.set_params(models=self.models) if self.models and "models" in reader.get_params() else reader

    def require_none(self) -> None:
        if self.models or self.pictures:
            raise ValueError("--models and --pictures go with images. Add --read documents, leaves or plants.")


def read_images(reader: "ImageReader", files: pd.DataFrame, sketches: Sketches | None, console: Console) -> "Findings":
    if sketches is not None:
        sketches.expect(files)
    findings = reader.set_params(progress=console.is_terminal).read(files, drawn=sketches.keep if sketches else None)
    for row, problem in findings.problems[findings.problems != ""].items():
        console.print(f"Warning: row {row}: {problem}")
    return findings
