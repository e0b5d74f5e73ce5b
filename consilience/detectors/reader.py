"""From a batch of images to a table of sources."""

import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from PIL import Image
from rich.console import Console
from rich.progress import track
from sklearn.base import BaseEstimator, TransformerMixin

from consilience.core.batch import POSITION
from consilience.core.marks import MARK, field_of, mark_of
from consilience.core.wording import listing, require_choice, show
from consilience.detectors.images import ImageError, Pixels, read_image

_MOST_NAMED = 20


class Findings(NamedTuple):
    """The `table` of sources, and for each of its rows the `problems` with its images, or an empty string."""

    table: pd.DataFrame
    problems: pd.Series


class Seen(NamedTuple):
    """The `values` of one image, and a function that returns a `picture` of what they were measured on."""

    values: Any
    picture: Callable[[], Pixels]


#: Is given the position of a row, the name of a part, and the picture of what was detected in its image.
Drawn = Callable[[int, str, Pixels], object]


class ImageReader(TransformerMixin, BaseEstimator, ABC, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A scikit-learn transformer from images to a table that a fusion takes. It learns nothing.

    A sample has one image for each of the reader's `parts`, such as a front and a back. An image is a path, an RGB
    or grey array, or a Pillow image; None or NaN means that there is none. `X` is a sequence of images of the first
    part, a sequence of tuples, or a DataFrame or mapping with a column for each part.
    """

    n_jobs: int | None
    progress: bool

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The names of a sample's images."""

    @abstractmethod
    def _columns(self, part: str) -> list[str]:
        """Name the values that one image gives."""

    @abstractmethod
    def _measure(self, image: Pixels, part: str) -> Seen:
        """Return those values, or raise an `ImageError`."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Check and return whatever changes the values, including a `version` of the method."""

    def identity(self) -> dict[str, Any]:
        """Return the reader's kind, settings and detectors. Its tables carry this, and a fusion records it."""
        return json.loads(json.dumps({"name": type(self).__name__, **self._settings()}))

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Check the settings and the detectors' weights."""
        self.identity()
        return self

    def transform(self, X: Any) -> pd.DataFrame:
        """Return the table. An image that cannot be used is named in a warning, and its sources are missing."""
        table, problems = self.read(X)
        if len(failed := problems[problems != ""]):
            lines = ["These images count as missing:", *failed.iloc[:_MOST_NAMED]]
            if len(failed) > _MOST_NAMED:
                lines.append(f"and {len(failed) - _MOST_NAMED} more; read(X) lists them all")
            warnings.warn("\n".join(lines), stacklevel=2)
        return table

    def read(self, X: Any, *, drawn: Drawn | None = None) -> Findings:
        """Return the table and each row's problems, without a warning.

        `drawn(position, part, picture)` is called, from any thread, with an RGB array of what `draw` would give.
        """
        identity, (samples, index) = self.identity(), self._samples(X)
        jobs = (delayed(self._row)(sample, at, index[at], drawn) for at, sample in enumerate(samples))
        done = Parallel(self.n_jobs, prefer="threads", return_as="generator")(jobs)
        console = Console(stderr=True)
        rows = list(
            track(done, "Reading images", len(index), console=console, transient=True, disable=not self.progress)
        )
        columns = self.get_feature_names_out()
        values = np.reshape([own for own, _ in rows], (-1, len(columns) - 1))
        marks = np.where(np.isnan(values).all(axis=1), np.nan, mark_of(identity))
        table = pd.DataFrame(np.column_stack([values, marks]), index, columns)
        table.attrs["reader"] = identity
        return Findings(table, pd.Series([problem for _, problem in rows], index, object, "problem"))

    def draw(self, image: Any, part: str | None = None) -> Image.Image:
        """Return a picture of what is detected, drawn over an image of this `part`, or else of the first."""
        self.identity()
        require_choice(part := part or self.parts[0], self.parts, "part")
        try:
            return Image.fromarray(self._measure(read_image(image), part).picture())
        except ImageError as error:
            raise ImageError(f"{_name(image) or 'The image'}: {error}") from error

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Name the columns of the sources, and last the one that marks which reader made a row."""
        sources = [column for part in self.parts for column in self._columns(part)]
        field = field_of(type(self).__name__, getattr(self, "organs", ()))
        return np.array([*sources, f"{MARK}.{field}"], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def _row(self, sample: tuple[Any, ...], position: int, row: Any, drawn: Drawn | None) -> tuple[Any, str]:
        values = [np.full(len(self._columns(part)), np.nan) for part in self.parts]
        problems = ["No image was given"] if all(image is None for image in sample) else []
        for part, image, own in zip(self.parts, sample, values, strict=True):
            if image is None:
                continue
            try:
                seen = self._measure(read_image(image), part)
                own[:] = seen.values
                if drawn is not None:
                    drawn(position, part, seen.picture())
            except ImageError as error:
                name = _name(image) or f"The {part} in row {show(row)}"
                problems.append(f"{name}: {error}")
        return np.concatenate(values), "; ".join(problems)

    def _samples(self, X: Any) -> tuple[list[tuple[Any, ...]], pd.Index]:
        if isinstance(X, Mapping):
            indexed = any(isinstance(own, pd.Series) for own in X.values())
            X = pd.DataFrame({name: own if isinstance(own, pd.Series) else _cells(own) for name, own in X.items()})
            X = X if indexed else X.rename_axis(POSITION)
        rows: Any = X
        if isinstance(X, pd.DataFrame):
            columns = [[None] * len(X) if header is None else X[header] for header in self._headers(X)]
            rows = zip(*columns, strict=True)
        elif _is_image(X):
            rows = [X]
        samples = []
        for row in rows:
            images = [row] if _is_image(row) or not np.iterable(row) else list(row)
            if len(images) > len(self.parts):
                raise ValueError(f"A sample has {len(images)} images, but its parts are only {listing(self.parts)}.")
            images += [None] * (len(self.parts) - len(images))
            samples.append(tuple(None if _is_absent(image) else image for image in images))
        labelled = isinstance(X, pd.DataFrame | pd.Series)
        return samples, X.index if labelled else pd.RangeIndex(len(samples), name=POSITION)

    def _headers(self, X: pd.DataFrame) -> list[Any]:
        """Return the column that holds each part, in any letter case, or None. The first may be called `file`."""
        spelt = {str(column).strip().casefold(): column for column in X.columns}
        found = [spelt.get(part.casefold()) for part in self.parts]
        if found[0] is None:
            only = X.columns[0] if X.shape[1] == 1 and not any(found) else None
            found[0] = spelt.get("file", only)
        if all(header is None for header in found):
            raise ValueError(
                f"The images need one of the columns {listing([*self.parts, 'file'])}, but have {listing(X.columns)}."
            )
        if None in found:
            # A misnamed column would otherwise pass for a part that is missing.
            for column in X.columns.difference(found, sort=False):
                if _holds_images(X[column]):
                    raise ValueError(f"The column {show(column)} holds images, but is none of {listing(self.parts)}.")
        return found


def _cells(images: Any) -> pd.Series:
    return pd.Series(list(images), dtype=object)


def _is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and (value.ndim < 3 or (value.ndim == 3 and value.shape[2] <= 4))
    return isinstance(value, str | os.PathLike | Image.Image)


def _holds_images(column: pd.Series) -> bool:
    """Judge by the first cell that is filled in."""
    return any(os.path.isfile(cell) if isinstance(cell, str) else _is_image(cell) for cell in column.dropna().iloc[:1])


def _is_absent(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def _name(image: Any) -> str | None:
    return str(Path(image)) if isinstance(image, str | os.PathLike) else None
