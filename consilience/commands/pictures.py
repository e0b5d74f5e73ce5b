"""What --pictures does: keep what was detected while images are read, and write it once the real work is saved."""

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
    """Pictures that wait in a temporary folder, in a form that is quick to write, to go to the `folder`."""

    def __init__(self, folder: Path, waiting: Path) -> None:
        self._folder, self._waiting = folder, waiting
        self._names: dict[tuple[int, str], str] = {}

    def expect(self, files: pd.DataFrame) -> None:
        """Name a picture for each image, and make sure that none would replace an image."""
        self._folder.mkdir(parents=True, exist_ok=True)
        paths = {(row, part): path for part in files for row, path in enumerate(files[part]) if pd.notna(path)}
        self._names = {(row, part): f"{row + 1}-{path.name}.png" for (row, part), path in paths.items()}
        for row, part in paths:
            # The parts of a sample may be files of one name, in different folders.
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
    """Write the pictures when the block has ended, so that an interruption then loses nothing else."""
    if folder is None:
        yield None
        return
    with TemporaryDirectory() as waiting:
        yield (sketches := Sketches(folder, Path(waiting)))
        with progress.status("Drawing"):
            sketches.write()
