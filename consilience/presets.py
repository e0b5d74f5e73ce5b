"""An image reader and a fusion that suit each other: by default ours, or else those of the two publications."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier

from consilience.detectors import DocumentReader, ImageReader, LeafReader, PlantReader
from consilience.detectors.documents.orientation import MOST_LINES
from consilience.detectors.leaves.plants import EMBEDDING
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.fusion import Fusion
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.embedding import Embedding
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement

__all__ = ["Preset", "documents", "leaves", "plants"]


class Preset(NamedTuple):
    """Neither is fitted. `sklearn.pipeline.make_pipeline(*preset)` joins them."""

    reader: ImageReader
    fusion: Fusion


def documents(*, published: bool = False, **settings: Any) -> Preset:
    """Return a `DocumentReader` with these `settings`, and a `BayesFusion`.

    If `published`, they are those of Buonanno et al. (2021): six shares of the whole picture, each in ten equal
    levels up to its own percentile, and naive Bayes.
    """
    return preset_for(DocumentReader(**settings), published)


def leaves(organs: Sequence[str] = (), *, published: bool = False, **settings: Any) -> Preset:
    """Return a `LeafReader` with these `organs` and `settings`, and a `BayesFusion`.

    If `published`, the fusion is that of Coquin et al. (2020): a random forest for each source, and DPCR.
    """
    return preset_for(LeafReader(organs, **settings), published)


def plants(organs: Sequence[str] = ("leaf", "bark"), **settings: Any) -> Preset:
    """Return a `PlantReader` with these `organs` and `settings`, and a `BayesFusion` that can refuse unknown things."""
    return preset_for(PlantReader(organs, **settings), published=False)


def preset_for(reader: ImageReader, published: bool) -> Preset:
    if published and isinstance(reader, DocumentReader):
        reader = clone(reader).set_params(ratios_only=True, crop=False)
        caps = {name: 75 if name == "barcode_back" else 95 for name in reader.get_feature_names_out()[:-1]}
        ratios = {name: Measurement.published(cap) for name, cap in caps.items()}
        return Preset(reader, BayesFusion.naive(ratios, prior="uniform"))
    if published and isinstance(reader, PlantReader):
        raise ValueError("Neither publication has an embedding. For the model of Coquin et al., use --read leaves.")
    sources: dict[str, Source] = {}
    for name, _, field in (column.partition(".") for column in reader.get_feature_names_out()[:-1]):
        if isinstance(reader, PlantReader) and name.endswith(EMBEDDING):
            sources[name] = Embedding()
        elif field:
            sources[name] = Features(RandomForestClassifier() if published else None)
        else:
            sources[name] = Category(list(range(MOST_LINES + 1))) if name.startswith("mrz") else Measurement()
    return Preset(reader, BeliefFusion.published(sources) if published else BayesFusion(sources))
