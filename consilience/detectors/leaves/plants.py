"""The reader for photographs of plants taken in the field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from consilience.detectors.embeddings import Embedder
from consilience.detectors.images import ImageError, Pixels
from consilience.detectors.leaves.reader import LeafReader
from consilience.detectors.reader import ImageReader, Seen
from consilience.detectors.weights import Folder

#: The suffix that turns an organ's name into the name of its embedding source.
EMBEDDING = "_embedding"


class PlantReader(ImageReader):
    """Read field photographs of a leaf, of bark, or of both. Needs the extra `embeddings`.

    Each organ has the sources of a `LeafReader` and a pretrained embedding, such as `leaf_embedding`. If no clean
    outline is found in a picture of a leaf, the embedding is its only source.

    Parameters
    ----------
    organs : sequence of str, default ("leaf", "bark")
        The names of a sample's pictures. Any organ other than "leaf" is treated as a close-up of a surface.
    embedding : path, optional
        A network to use instead of DINOv2-small: a folder with a `transformers` vision model in safetensors format, or
        an ONNX file, which needs no torch.
    models : path, optional
        The folder of weights, by default that in CONSILIENCE_MODELS. DINOv2 is downloaded unless this has a folder
        `dinov2-small`. It may also be the path of a network, like `embedding`.
    n_jobs : int, default -1
        The number of images read in parallel. -1 uses every core.
    progress : bool, default False
        Show a progress bar on standard error.
    """

    def __init__(
        self,
        organs: Sequence[str] = ("leaf", "bark"),
        *,
        embedding: Folder = None,
        models: Folder = None,
        n_jobs: int | None = -1,
        progress: bool = False,
    ) -> None:
        self.organs = organs
        self.embedding = embedding
        self.models = models
        self.n_jobs = n_jobs
        self.progress = progress

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of a sample's images, which are the `organs`."""
        return tuple(self.organs)

    @property
    def _descriptors(self) -> LeafReader:
        return LeafReader([organ for organ in self.organs if organ != "leaf"])

    @property
    def embedder(self) -> Embedder:
        """The network that gives the embeddings."""
        # On the command line, --models names either the network or a folder that holds it.
        given = Path(self.models or ".").expanduser()
        if self.models and (given.is_file() or (given / "config.json").is_file()):
            return Embedder(given.absolute())
        return Embedder(self.embedding, models=self.models)

    def _settings(self) -> dict[str, Any]:
        names = [*self.parts, *(f"{organ}{EMBEDDING}" for organ in self.parts)]
        if isinstance(self.organs, str) or not names or len(set(names)) < len(names):
            raise ValueError(f"organs is {self.organs!r}. Give a list of different names, such as ['leaf', 'bark'].")
        return self._descriptors._settings() | {"organs": list(self.organs), "embedding": self.embedder.identity()}

    def _columns(self, part: str) -> list[str]:
        embedding = [f"{part}{EMBEDDING}.{field + 1}" for field in range(self.embedder.size())]
        return self._descriptors._columns(part) + embedding

    def _measure(self, image: Pixels, part: str) -> Seen:
        try:
            values, picture = self._descriptors._measure(image, part)
        except ImageError:
            values, picture = np.full(len(self._descriptors._columns(part)), np.nan), image.copy
        return Seen(np.append(values, self.embedder.embed(image)), picture)
