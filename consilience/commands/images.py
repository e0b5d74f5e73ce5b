"""What --read does: choose a reader, run it over the listed images, and say which failed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import Console

from consilience.commands.declarations import declared
from consilience.commands.pictures import Sketches

if TYPE_CHECKING:
    from consilience.detectors.reader import Findings, ImageReader


@dataclass(frozen=True)
class ImageOptions:
    read: str | None = None
    models: Path | None = None
    pictures: Path | None = None

    def reader(self) -> "ImageReader":
        from consilience.detectors import DocumentReader, ImageReader, LeafReader, PlantReader

        known: Any = {"documents": DocumentReader, "leaves": LeafReader, "plants": PlantReader}.get(
            str(self.read).lower()
        )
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
