"""List the images of each sample: from a manifest, from folders, or from the files themselves."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from consilience.core.wording import listing
from consilience.tables.formats import read_whole
from consilience.tables.headers import ID_HEADER, find, require
from consilience.tables.labels import read_group, read_target
from consilience.tables.layouts import Request
from consilience.tables.spelling import as_text, key_of

_IMAGE = re.compile(r"\.(jpe?g|jfif|png|tiff?|webp|bmp|gif|p[bgp]m|heic|heif|avif|pdf)$", re.IGNORECASE)
# Files that commonly lie among images, and are skipped without a warning.
_CLUTTER = re.compile(r"^thumbs\.db$|\.(ini|txt|md|csv|json|xml|xmp|nc|xlsx)$", re.IGNORECASE)


@dataclass(frozen=True)
class Manifest:
    """The samples' images. `files` has a path or None for each part, and for each further column of images."""

    files: pd.DataFrame
    ids: pd.Series
    y: pd.Series | None = None
    groups: pd.Series | None = None

    def paths(self) -> list[Path]:
        return [path for path in self.files.to_numpy().flat if pd.notna(path)]


def read_manifest(
    request: Request,
    parts: Sequence[str],
    target: str | None = None,
    group: str | None = None,
    *,
    training: bool = False,
    usual_id: str | None = None,
    any_parts: bool = False,
) -> Manifest:
    """List the images. An image column that is not in `parts` is taken to be misnamed, unless `any_parts` is set."""
    first, *others = request.paths
    if others or first.is_dir() or _IMAGE.search(first.name):
        if group or request.identifier:
            raise ValueError("--group and --id name columns, so they need a manifest and not a folder of images.")
        return _from_files(request, parts, training)
    named = {key_of(name) for name in (*parts, "file", target, request.identifier) if name}
    frame, cells = read_whole(first, named.__contains__, request.dialect), request.cells()
    if not len(frame):
        raise ValueError(f"{first} has a header, but no rows.")
    if training and target is None:
        raise ValueError(f"Name the column of true classes with --target. {first} has {listing(frame.columns)}.")
    target, group, identifier = (name and require(frame, name, first) for name in (target, group, request.identifier))
    frame = frame.drop(columns=list(filter(None, (find(frame, name) for name in request.ignore))))
    if target and (as_text(frame[target]) == "").all():
        raise ValueError(f"The column {target!r} of {first} is empty, but images can only be learned from with labels.")
    headers = {part: find(frame, part) for part in parts}
    headers[parts[0]] = headers[parts[0]] or find(frame, "file")
    if (main := next(filter(None, headers.values()), None)) is None:
        raise ValueError(
            f"{first} needs one of the columns {listing([*parts, 'file'])}. Its columns are {listing(frame.columns)}."
        )
    texts = {header: as_text(frame[header]) for header in frame}
    texts = {header: text[~text.map(key_of).isin(cells.missing)] for header, text in texts.items()}
    for header, text in texts.items():
        if header not in (*headers.values(), target, group, identifier) and len(text) and all(map(_IMAGE.search, text)):
            headers[key_of(header).replace(".", "_")] = header
    if (absent := [part for part in parts if not headers[part]]) and len(headers) > len(parts) and not any_parts:
        raise ValueError(
            f"{first} lacks {absent[0]!r}, but has images in {list(headers.values())[-1]!r}. "
            "Rename that column, or list it with --ignore."
        )
    # A manifest that was written on Windows has backslashes in its paths.
    files = {
        part: {row: first.parent / text.replace("\\", "/") for row, text in (texts[header].items() if header else ())}
        for part, header in headers.items()
    }
    identifier = identifier or find(frame, usual_id) or next((h for h in frame if ID_HEADER.fullmatch(key_of(h))), main)
    ids = as_text(frame[identifier])
    if identifier == main:
        # With no column of ids, each row is named by the first file that it has.
        for header in filter(None, headers.values()):
            ids = ids.where(ids != "", as_text(frame[header]))
    return Manifest(
        pd.DataFrame(files, frame.index, dtype=object),
        ids.rename(identifier),
        None if target is None else read_target(frame, target, cells),
        read_group(frame, group, cells),
    )


def _from_files(request: Request, parts: Sequence[str], training: bool) -> Manifest:
    """A subfolder names a class. Files such as `7_front.jpg` and `7_back.jpg` are the parts of one sample."""
    samples: list[dict[str, Path]] = []
    labels, open_samples = [], dict[tuple[Path, str], dict[str, Path]]()
    ending = re.compile(rf"(.*?)(?:(?:^|[-_ .])({'|'.join(map(re.escape, parts))}))?", re.IGNORECASE | re.DOTALL)
    for given in request.paths:
        for path in _images_in(given) if given.is_dir() else [given]:
            subfolders = path.relative_to(given).parts[:-1]
            label = subfolders[0] if subfolders else ""
            if training and not label:
                raise ValueError(f"{path} has no class. Give a manifest, or a folder with a subfolder for each class.")
            stem, word = ending.fullmatch(path.stem).groups()  # type: ignore[union-attr]
            part = next((part for part in parts if part.lower() == (word or "").lower()), parts[0])
            key = path.parent, stem.casefold()
            if key not in open_samples or part in open_samples[key]:
                open_samples[key] = {}
                samples.append(open_samples[key])
                labels.append(label)
            open_samples[key][part] = path
    if not samples:
        raise ValueError(f"There are no images in {listing(map(str, request.paths))}.")
    index = pd.RangeIndex(1, len(samples) + 1)
    ids = pd.Series(
        [str(sample.get(parts[0]) or next(iter(sample.values()))) for sample in samples], index, name="file"
    )
    files = pd.DataFrame(samples, index, list(parts), object)
    if not training:
        return Manifest(files, ids)
    folders = pd.DataFrame({"folder": labels}, index)
    return Manifest(files, ids, read_target(folders, "folder", request.cells()))


def _images_in(folder: Path) -> list[Path]:
    found = sorted(Path(place, name) for place, _, names in os.walk(folder, followlinks=True) for name in names)
    found = [path for path in found if not re.search(r"(^|/)(\.|__MACOSX)", path.relative_to(folder).as_posix())]
    if others := [path.name for path in found if not (_IMAGE.search(path.name) or _CLUTTER.search(path.name))]:
        warnings.warn(
            f"These files in {folder} are not named as images, and are left out: {listing(others)}.", stacklevel=2
        )
    return [path for path in found if _IMAGE.search(path.name)]
