"""What --read does: choose a reader, run it over the listed images, and say which failed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from joblib import Parallel, delayed
from rich.console import Console

from consilience.commands.declarations import declared
from consilience.core.files import protect, replacing

if TYPE_CHECKING:
    from consilience.detectors.reader import Findings, ImageReader


@dataclass(frozen=True)
class ImageOptions:
    read: str | None = None
    models: Path | None = None
    pictures: Path | None = None

    def reader(self) -> "ImageReader":
        from consilience.detectors import DocumentReader, ImageReader, LeafReader

        known: Any = {"documents": DocumentReader, "leaves": LeafReader}.get(str(self.read).lower())
        noun = "'documents', 'leaves' or an image reader"
        reader = known() if known else declared(str(self.read), "--read", ImageReader, noun)
        return reader.set_params(models=self.models) if self.models and "models" in reader.get_params() else reader

    def require_none(self) -> None:
        if self.models or self.pictures:
            raise ValueError("--models and --pictures go with images. Add --read documents or --read leaves.")


def read_images(reader: "ImageReader", files: pd.DataFrame, pictures: Path | None, console: Console) -> "Findings":
    if pictures is not None:
        pictures.mkdir(parents=True, exist_ok=True)
    findings = reader.set_params(progress=console.is_terminal).read(files)
    for row, problem in findings.problems[findings.problems != ""].items():
        console.print(f"Warning: row {row}: {problem}")
    if pictures is not None:
        paths = [(number + 1, path) for number, row in enumerate(files.to_numpy()) for path in row if pd.notna(path)]
        targets = [pictures / f"{number}-{path.name}.png" for number, path in paths]
        for target in set(targets).intersection(pictures / path.name for _, path in paths):
            protect([path for _, path in paths], target)
        with console.status("Drawing"):
            jobs = (delayed(_draw)(reader, path, target) for (_, path), target in zip(paths, targets, strict=True))
            Parallel(reader.n_jobs, prefer="threads")(jobs)
    return findings


def _draw(reader: "ImageReader", path: Path, target: Path) -> None:
    from consilience.detectors import ImageError

    try:
        picture = reader.draw(path)
    except ImageError:
        return  # It has been reported when it was read.
    with replacing(target) as partial:
        picture.save(partial, "PNG")
