"""The command `predict`."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path

import numpy as np
import xarray as xr
from rich.console import Console

from consilience.commands import numbers
from consilience.commands.adapting import adapted_to_table, require_consistent_options
from consilience.commands.deciding import policy_of
from consilience.commands.declarations import request_of
from consilience.commands.images import chosen_reader, read_images, refuse_image_options
from consilience.commands.options import Adapting, Answering, Images, Reading, split
from consilience.commands.over_time import answered
from consilience.commands.pictures import Sketches, drawing
from consilience.commands.showing import load_trusting
from consilience.commands.terminal import Terminal
from consilience.core.files import protect
from consilience.core.wording import counted, listing, require_choice
from consilience.models.constants import TELLING_ROWS
from consilience.models.data.inputs import of_sources
from consilience.models.data.provenance import require_same_reader
from consilience.models.fusion import Fusion
from consilience.models.number import NumberFusion
from consilience.models.shift.batches import ADVICE
from consilience.tables.answers import NO_READING, Policy, answers
from consilience.tables.layouts import Request
from consilience.tables.streaming import NewRows, read_new
from consilience.tables.writing import ENDINGS, write_answers

_SPECIES_LISTED = 10


def predict(
    model: Path,
    trusted: Sequence[str],
    reading: Reading,
    images: Images,
    answering: Answering,
    adapting: Adapting,
    screen: Terminal,
) -> None:
    request = request_of(reading)
    check_output(answering.output, [model, *request.paths])
    require_consistent_options(adapting, [model, *request.paths], answering.output)
    fusion = load_trusting(model, trusted)
    if not isinstance(fusion, Fusion | NumberFusion):
        raise ValueError(f"{model} holds a {type(fusion).__name__}, but predict needs a model that fit made.")
    with drawing(images.pictures, screen.progress) as sketches:
        if isinstance(fusion, NumberFusion):
            numbers.require_suitable(request, answering, images, **asdict(adapting))
            parts = of_table(fusion, request, answering, screen)
        elif images.read or "name" in (fusion.reader_ or ()):
            if answering.carry or request.sequence or request.time:
                raise ValueError("--carry, --sequence and --time go with a table of readings, and not with images.")
            if adapting != Adapting():
                raise ValueError("--adapt and --to-label go with a table of readings. For images, use Python.")
            parts = _of_images(fusion, request, images, policy_of(answering, fusion), screen.progress, sketches)
        else:
            refuse_image_options(images)
            parts = of_table(fusion, request, answering, screen, adapting, watch=not adapting.adapt)
        summary = deliver(parts, answering.output)
        screen.say(*request.journal.lines(), *summary, aside=True)


def check_output(output: Path | None, inputs: Iterable[Path]) -> None:
    if output is not None:
        protect(inputs, output)
        require_choice(output.suffix.lower(), ENDINGS, "The ending of the output")


def deliver(parts: Iterable[xr.Dataset], output: Path | None) -> list[str]:
    """Write the answers, and return the lines that summarise them."""
    undecided, rows, noun = Counter[str](), 0, ""

    def count(result: xr.Dataset) -> xr.Dataset:
        nonlocal rows, noun
        noun = "estimate" if "estimate" in result else "decision"
        rows += result.sizes["sample"]
        undecided.update(result["problem"].to_numpy()[~result["decided"].to_numpy()])
        return result

    write_answers(map(count, parts), output)
    reasons = "; ".join(f"{reason} ({times:,})" for reason, times in undecided.most_common(3))
    lines = [f"No {noun} in {undecided.total():,} of {counted(rows, 'row')}: {reasons}."] if undecided else []
    return lines if output is None else [*lines, f"Wrote {counted(rows, 'row')} to {output}."]


def of_table(
    fusion: Fusion | NumberFusion,
    request: Request,
    answering: Answering,
    screen: Terminal,
    adapting: Adapting | None = None,
    *,
    watch: bool = False,
) -> Iterator[xr.Dataset]:
    """Yield the answers for a table, chunk by chunk. With `watch`, also warn of shift since training."""
    done, screen.warned_rows = 0, "added"
    with screen.progress.status("Predicting") as status:
        if isinstance(fusion, Fusion) and adapting and adapting != Adapting():
            fusion, chunks = adapted_to_table(fusion, request, split(answering.carry), adapting)
        else:
            chunks = read_new(request, fusion, split(answering.carry))
        if isinstance(fusion, NumberFusion):
            results = numbers.estimated(fusion, chunks, answering)
        else:
            chunks, policy = _checked_for_shift(fusion, chunks) if watch else chunks, policy_of(answering, fusion)
            results = answered(fusion, chunks, policy, request.journal, look_ahead=answering.look_ahead)
        for result in results:
            yield result
            done += result.sizes["sample"]
            status.update(f"Predicting: {done:,} rows done")
    if not done:
        raise ValueError(f"{request.paths[0]} has a header, but no rows.")


def _checked_for_shift(fusion: Fusion, chunks: Iterator[NewRows]) -> Iterator[NewRows]:
    """Yield the chunks, and check the first for shift. Recordings are not checked: their answers name failures."""
    for number, rows in enumerate(chunks):
        yield rows
        if number == 0 and rows.timing is None and len(fusion.sources_) > 1:
            for text in _shift_warnings(fusion, rows):
                warnings.warn(text, stacklevel=1)


def _shift_warnings(fusion: Fusion, rows: NewRows) -> list[str]:
    """Describe how some rows differ from the training rows, if they do."""
    # Answering these rows has already warned of any bad readings.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        batch = fusion.model_.read(rows.X)
        if batch.rows < TELLING_ROWS:
            return []
        changes, finding = fusion._watch.changes(batch)
    if failing := list(compress(fusion.sources_, changes["failing"])):
        return [f"The sources disagree more than in training, above all {listing(failing)}. {ADVICE}"]
    return list(map(str, fusion._watch.remarks(batch, TELLING_ROWS, finding)))


def _of_images(
    fusion: Fusion, request: Request, images: Images, policy: Policy, progress: Console, sketches: Sketches | None
) -> Iterator[xr.Dataset]:
    """Yield the answers for a list of images, read with the model's own image reader."""
    from consilience.detectors import LeafReader, PlantReader, reader_of
    from consilience.tables.manifests import read_manifest

    if not fusion.reader_:
        raise ValueError("This model was fitted on a table, so it cannot read images. Leave out --read.")
    reader = chosen_reader(images) if images.read else None
    # Only a reader from a file has settings of its own. The built-in names take theirs from the model.
    if reader is None or (":" not in str(images.read) and type(reader).__name__ == fusion.reader_.get("name")):
        reader = reader_of(fusion, models=images.models)
    require_same_reader(fusion.reader_, reader.identity())
    manifest = read_manifest(request, reader.parts, usual_id=getattr(fusion, "table_", {}).get("id"))
    table, problems = read_images(reader, manifest.files.iloc[:, : len(reader.parts)], sketches, progress)
    if isinstance(reader, LeafReader | PlantReader):
        policy = replace(policy, top=policy.top or _SPECIES_LISTED, votes=True)
    result = answers(fusion, NewRows(of_sources(table, fusion.sources_), manifest.ids), 0, policy)
    # The cause of an image's failure replaces "no source has a reading", and is added to any other problem.
    reasons = zip(problems, result["problem"].to_numpy(), strict=True)
    both = [
        own if own and other in ("", NO_READING) else "; ".join(filter(None, [own, other])) for own, other in reasons
    ]
    yield result.assign(problem=result["problem"].copy(data=np.array(both, dtype=object)))
