"""The part of an exported graph that goes from pictures to their embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from array_api_compat import array_namespace
from scipy.ndimage import zoom

from consilience.models.data.provenance import require_same_reader

if TYPE_CHECKING:
    from consilience.detectors.embeddings import Embedder

# The least cosine similarity between the file's embedding of a test picture and the reader's. DINOv2 reaches 0.99.
_LEAST_COSINE = 0.95


@dataclass(frozen=True)
class Pictures:
    """The image network of an export.

    `organs` maps each organ to its embedding source. `fields` gives the positions of that source's fields in the
    network's output.
    """

    embedder: "Embedder"
    organs: dict[str, str]
    fields: dict[str, list[int]]

    @classmethod
    def of(cls, fusion: Any, models: Any) -> Self | None:
        """Return None unless the fusion was fitted on the embeddings of a `PlantReader`."""
        if (fusion.reader_ or {}).get("name") != "PlantReader":
            return None
        from consilience.detectors import reader_of
        from consilience.detectors.leaves.plants import EMBEDDING

        reader: Any = reader_of(fusion, models=models)
        require_same_reader(fusion.reader_, reader.identity())
        sources = fusion.sources_
        organs = {organ: organ + EMBEDDING for organ in reader.parts if organ + EMBEDDING in sources}
        fields = {
            organ: [int(field) - 1 for field in sources[name].description(name, fusion.classes_)["fields"]]
            for organ, name in organs.items()
        }
        return cls(reader.embedder, organs, fields) if organs else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        side = self.embedder.network().side
        return dict.fromkeys(self.organs, (side, side, 3))

    def description(self) -> dict[str, Any]:
        from consilience.detectors.embeddings import MIDDLE

        organs = [{"name": organ, "source": name, "vector": f"{organ}_vector"} for organ, name in self.organs.items()]
        return {"organs": organs, "side": self.embedder.network().side, "middle": MIDDLE}

    def vectors(self, pictures: Mapping[str, Any], readings: Mapping[str, Any]) -> dict[str, Any]:
        """Return each embedding source's readings: the embedding of its picture if there is one, or else its input."""
        from consilience.detectors.embedding_graph import embedded

        xp = array_namespace(*readings.values())
        found = embedded(self.embedder, xp.concat([pictures[organ] for organ in self.organs]))
        found = xp.reshape(found, (len(self.organs), -1, self.embedder.size()))
        vectors = {}
        for at, (organ, name) in enumerate(self.organs.items()):
            own = xp.take(found[at, ...], xp.asarray(np.array(self.fields[organ])), axis=1)
            vectors[name] = xp.where(xp.isnan(own), readings[name], own)
        return vectors

    def require_agreement(self, session: Any, missing: Mapping[str, Any]) -> None:
        """Compare the file's embedding of a random picture with the reader's. `missing` has NaN for every input."""
        rng = np.random.default_rng(0)
        for organ, (side, *_) in self.shapes.items():
            picture = zoom(rng.uniform(0, 255, (7, 7, 3)), (side / 7, side / 7, 1), order=1).round()
            (found,) = session.run([f"{organ}_vector"], {**missing, organ: picture[None].astype(np.float32)})[0]
            expected = self.embedder.embed_middle(picture)[self.fields[organ]]
            if not found @ expected >= _LEAST_COSINE * np.linalg.norm(found) * np.linalg.norm(expected):
                raise ValueError(
                    f"In the exported graph, {self.embedder.path} gives other vectors than in Python, so nothing was "
                    "written. Convert the network to ONNX yourself and fit again. ONNX is exported unchanged."
                )
