"""The command `predict`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import xarray as xr
from rich.console import Console

from consilience.commands.images import ImageOptions, read_images
from consilience.commands.showing import load_trusting
from consilience.core.files import protect, replacing
from consilience.core.wording import require_choice
from consilience.models.fusion import Fusion
from consilience.models.inputs import of_sources
from consilience.models.storage.file import save_rows
from consilience.tables.manifests import read_manifest
from consilience.tables.reading import Request, read_new
from consilience.tables.writing import answers, with_votes, write_csv

_SPECIES_LISTED = 10


def predict(
    model: Path,
    trusted: Sequence[str],
    request: Request,
    images: ImageOptions,
    output: Path | None,
    top: int | None,
    progress: Console,
) -> None:
    if output is not None:
        protect([model, *request.paths], output)
        require_choice(output.suffix.lower(), (".csv", ".nc"), "The ending of the output")
    fusion = load_trusting(model, trusted)
    if not isinstance(fusion, Fusion):
        raise ValueError(f"{model} holds a {type(fusion).__name__}, but predict needs a model that fit made.")
    if images.read or fusion.reader_:
        parts = _of_images(fusion, request, images, top, progress)
    else:
        images.require_none()
        parts = _of_table(fusion, request, top, progress)
    if output is None:
        return write_csv(parts, sys.stdout.buffer)
    if output.suffix.lower() == ".nc":
        save_rows(parts, output)
    else:
        with replacing(output) as partial, partial.open("wb") as file:
            write_csv(parts, file)
    return progress.print(f"Wrote {output}.")


def _of_table(fusion: Fusion, request: Request, top: int | None, progress: Console) -> Iterator[xr.Dataset]:
    done = 0
    with progress.status("Predicting") as status:
        for ids, X in read_new(request, fusion):
            result = answers(fusion, X, ids, done, top)
            yield result
            done += result.sizes["sample"]
            status.update(f"Predicting: {done:,} rows done")
    if not done:
        raise ValueError(f"{request.paths[0]} has a header, but no rows.")


def _of_images(
    fusion: Fusion, request: Request, images: ImageOptions, top: int | None, progress: Console
) -> Iterator[xr.Dataset]:
    from consilience.detectors import LeafReader, reader_of

    if not fusion.reader_:
        raise ValueError("This model was fitted on a table, so it cannot read images. Leave out --read.")
    reader = images.reader() if images.read else None
    # Only a reader from a file has settings of its own. The two names take theirs from the model.
    if reader is None or (":" not in str(images.read) and type(reader).__name__ == fusion.reader_["name"]):
        reader = reader_of(fusion, models=images.models)
    fusion.require_reader(reader.identity())
    manifest = read_manifest(request, reader.parts, usual_id=getattr(fusion, "table_", {}).get("id"))
    table, problems = read_images(reader, manifest.files.iloc[:, : len(reader.parts)], images.pictures, progress)
    X = of_sources(table, fusion.sources_)
    leaves = isinstance(reader, LeafReader)
    result = answers(fusion, X, manifest.ids, 0, top or (_SPECIES_LISTED if leaves else None))
    yield (with_votes(result, fusion, X) if leaves else result).assign(problem=("sample", problems.to_numpy(str)))
