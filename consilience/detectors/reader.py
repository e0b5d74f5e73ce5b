"""The base class of the readers, which turn a batch of images into a table of sources."""

import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from PIL import Image
from rich.console import Console
from rich.progress import track
from sklearn.base import BaseEstimator, TransformerMixin

from consilience.core.aliases import Targets
from consilience.core.batch import POSITION
from consilience.core.marks import MARK, field_of, mark_of
from consilience.core.numerics import Array
from consilience.core.wording import listing, require_choice, show
from consilience.detectors.images import ImageError, ImageLike, Pixels, read_image

#: The images of a batch, in any of the forms that `ImageReader` lists.
Images: TypeAlias = ImageLike | Iterable[Any] | Mapping[str, Any] | pd.DataFrame

# A warning names at most this many images.
_MOST_NAMED = 20


class Findings(NamedTuple):
    """The `table` of sources, and each row's `problems` with its images, which is an empty string if there are none."""

    table: pd.DataFrame
    problems: pd.Series


class Seen(NamedTuple):
    """The `values` measured in one image, and a function `picture` that draws what was detected."""

    values: Any
    picture: Callable[[], Pixels]


#: A callback that receives a row's position, a part's name, and a picture of what was detected in that image.
Drawn = Callable[[int, str, Pixels], object]


class ImageReader(TransformerMixin, BaseEstimator, ABC, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A stateless scikit-learn transformer from images to a table of sources, which a fusion takes as `X`.

    A sample has one image for each of the reader's `parts`, such as a front and a back. An image is a path, an RGB or
    grey array, or a Pillow image. None or NaN marks a missing one. A batch is a sequence of images of the first part, a
    sequence of tuples, or a DataFrame or mapping with a column for each part.
    """

    n_jobs: int | None
    progress: bool

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The names of a sample's images."""

    @abstractmethod
    def _columns(self, part: str) -> list[str]:
        """Return the names of the values measured in one image of this part."""

    @abstractmethod
    def _measure(self, image: Pixels, part: str) -> Seen:
        """Measure one image, or raise an `ImageError`."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Validate and return the settings that affect the values, including a `version` of the method."""

    def identity(self) -> dict[str, Any]:
        """Describe the reader. Its tables carry this description, and a fusion records it as `reader_`.

        Returns
        -------
        dict
            The reader's name, its settings and the hashes of its networks, as JSON values.
        """
        return json.loads(json.dumps({"name": type(self).__name__, **self._settings()}))

    def fit(self, X: Images | None = None, y: "Targets | None" = None) -> Self:
        """Check the settings and the detectors' weights. Nothing is learned.

        Parameters
        ----------
        X, y : optional
            Ignored. They are accepted so that the reader can be a step in a pipeline.

        Returns
        -------
        self
        """
        self.identity()
        return self

    def transform(self, X: Images) -> pd.DataFrame:
        """Measure a batch of images. An unusable image is named in a warning, and its sources are missing.

        Parameters
        ----------
        X : Images
            The samples: a sequence of images or of tuples, or a DataFrame or mapping with a column for each part.

        Returns
        -------
        DataFrame of shape (samples, columns)
            The columns are those of `get_feature_names_out`.
        """
        table, problems = self.read(X)
        if len(failed := problems[problems != ""]):
            lines = ["These images count as missing:", *failed.iloc[:_MOST_NAMED]]
            if len(failed) > _MOST_NAMED:
                lines.append(f"and {len(failed) - _MOST_NAMED} more; read(X) lists them all")
            warnings.warn("\n".join(lines), stacklevel=2)
        return table

    def read(self, X: Images, *, drawn: Drawn | None = None) -> Findings:
        """Measure a batch of images, and return any problems instead of warning of them.

        Parameters
        ----------
        X : Images
            The samples, as for `transform`.
        drawn : callable, optional
            Called as `drawn(position, part, picture)` for each usable image, possibly from another thread. `picture` is
            what `draw` would return, as an RGB array.

        Returns
        -------
        table : DataFrame of shape (samples, columns)
            As from `transform`.
        problems : Series of shape (samples,)
            Why a row's images could not be used, or an empty string.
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

    def draw(self, image: ImageLike, part: str | None = None) -> Image.Image:
        """Draw what the reader detects in one image.

        Parameters
        ----------
        image : path, array or PIL.Image.Image
            The image. If it cannot be used, an `ImageError` is raised.
        part : str, optional
            Which of the `parts` it shows. The default is the first.

        Returns
        -------
        PIL.Image.Image
            The cropped subject, with the detections drawn over it.
        """
        self.identity()
        require_choice(part := part or self.parts[0], self.parts, "part")
        try:
            return Image.fromarray(self._measure(read_image(image), part).picture())
        except ImageError as error:
            raise ImageError(f"{_name(image) or 'The image'}: {error}") from error

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Return the names of the table's columns.

        Parameters
        ----------
        input_features : optional
            Ignored. It is accepted for compatibility with scikit-learn.

        Returns
        -------
        ndarray of shape (columns,)
            `source` or `source.field` for each value. The last column is not a source: it identifies the reader.
        """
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
            # A misnamed column would otherwise be taken for a missing part.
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
    """Tell whether a column holds images, judging by its first non-missing cell."""
    return any(os.path.isfile(cell) if isinstance(cell, str) else _is_image(cell) for cell in column.dropna().iloc[:1])


def _is_absent(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def _name(image: Any) -> str | None:
    return str(Path(image)) if isinstance(image, str | os.PathLike) else None
