"""The option --pictures: keep the detections while images are read, and write them once the main output is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from joblib import Parallel, delayed
from rich.console import Console

from consilience.core.files import protect, replacing


class Sketches:
    """Annotated images, which wait in a temporary folder as JPEG, being quick to write, and go to `folder` as PNG."""

    def __init__(self, folder: Path, waiting: Path) -> None:
        self._folder, self._waiting = folder, waiting
        self._names: dict[tuple[int, str], str] = {}

    def expect(self, files: pd.DataFrame) -> None:
        """Choose a file name for each annotated image, and check that none would overwrite an input."""
        self._folder.mkdir(parents=True, exist_ok=True)
        paths = {(row, part): path for part in files for row, path in enumerate(files[part]) if pd.notna(path)}
        self._names = {(row, part): f"{row + 1}-{path.name}.png" for (row, part), path in paths.items()}
        for row, part in paths:
            # The parts of a sample may have the same file name, in different folders.
            if any(self._names.get((row, other)) == self._names[row, part] for other in files if other != part):
                self._names[row, part] = f"{row + 1}-{part}-{paths[row, part].name}.png"
        for name in set(self._names.values()).intersection(path.name for path in paths.values()):
            protect(list(paths.values()), self._folder / name)

    def keep(self, row: int, part: str, picture: Any) -> None:
        from PIL import Image

        Image.fromarray(picture).save(self._waiting / self._names[row, part], "JPEG", quality=95, subsampling=0)

    def write(self) -> None:
        Parallel(-1, prefer="threads")(map(delayed(self._write), list(self._waiting.iterdir())))

    def _write(self, sketch: Path) -> None:
        from PIL import Image

        with Image.open(sketch) as picture, replacing(self._folder / sketch.name) as partial:
            picture.save(partial, "PNG")


@contextmanager
def drawing(folder: Path | None, progress: Console) -> Iterator[Sketches | None]:
    """Write the pictures after the block has ended, so that interrupting them cannot lose the main output."""
    if folder is None:
        yield None
        return
    with TemporaryDirectory() as waiting:
        yield (sketches := Sketches(folder, Path(waiting)))
        with progress.status("Drawing"):
            sketches.write()
