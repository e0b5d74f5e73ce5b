"""The base class of the detectors that run an ONNX file."""

import os
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.images import Pixels, resized
from consilience.detectors.onnx_files import NETWORK_ERRORS, network_digest, session
from consilience.detectors.weights import Folder, Published, locate

# These networks downsample five times, so each side of the input must be a multiple of 32.
_STRIDE = 32


@dataclass(frozen=True)
class OnnxDetector(ABC):
    """A detector whose `weights` are an ONNX file, which is opened when it is first needed."""

    published: ClassVar[Published | None] = None

    weights: str | os.PathLike[str] | None = None
    models: Folder = field(default=None, kw_only=True)

    @abstractmethod
    def _detect(self, image: Pixels) -> Boxes: ...

    def detect(self, image: Pixels) -> Boxes:
        """Run the network on an image.

        Parameters
        ----------
        image : ndarray of shape (height, width, 3)
            RGB values of type uint8.

        Returns
        -------
        Boxes
            The detections, in pixels of `image`.
        """
        path = self._path
        try:
            return self._detect(image)
        except NETWORK_ERRORS as error:
            raise ValueError(f"{path} does not work as a {type(self).__name__} model: {error}") from error

    def identity(self) -> dict[str, Any]:
        """Return the detector's name, its settings, and its file's name and SHA-256, as a dict of JSON values."""
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        settings = {name: value for name, value in settings.items() if name not in ("weights", "models")}
        return {"name": type(self).__name__, "file": self._path.name, "sha256": network_digest(self._path), **settings}

    @cached_property
    def _path(self) -> Path:
        if (weights := self.weights or self.published) is None:
            raise ValueError(f"{type(self).__name__} has no published weights. Give the path of your ONNX file.")
        return locate(weights, self.models)

    @cached_property
    def _session(self) -> Any:
        return session(self._path)

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def _input(self) -> Any:
        return max(self._session.get_inputs(), key=lambda own: len(own.shape))

    @property
    def _channels_last(self) -> bool:
        return bool(self._input.shape[3] == 3)

    def _fixed_size(self) -> tuple[int, int] | None:
        """Return the input's width and height, or None if the file accepts any size."""
        height, width = self._input.shape[1:3] if self._channels_last else self._input.shape[2:]
        return (width, height) if isinstance(width, int) and isinstance(height, int) else None

    def _stretched(self, image: Pixels, side: int) -> tuple[Pixels, Floats]:
        """Resize to the file's input size, or else to about this longer `side`. Also return the inverse scale."""
        size = np.array(image.shape[1::-1])
        steps = np.maximum((size * side / size.max() / _STRIDE).round(), 1).astype(int)
        wanted = self._fixed_size() or (_STRIDE * steps).tolist()
        return resized(image, wanted / size), size / wanted

    def _run(self, pixels: Pixels, **others: Floats) -> dict[str, Floats]:
        """Run on one (height, width, 3) image, with its channels first or last as the file wants them."""
        batch = pixels[None] if self._channels_last else pixels.transpose(2, 0, 1)[None]
        given = {self._input.name: batch} | others
        outputs = self._session.run(None, {name: np.ascontiguousarray(v, np.float32) for name, v in given.items()})
        return {own.name: values for own, values in zip(self._session.get_outputs(), outputs, strict=True)}
