"""Image readers, each paired with a fusion that suits its sources."""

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
    """An unfitted image reader and fusion. `sklearn.pipeline.make_pipeline(*preset)` joins them.

    Attributes
    ----------
    reader : ImageReader
        Turns images into a table of sources.
    fusion : BayesFusion or BeliefFusion
        Has a source declared for each of the reader's.
    """

    reader: ImageReader
    fusion: Fusion


def documents(*, published: bool = False, **settings: Any) -> Preset:
    """Return a reader and a fusion for classifying identity documents.

    Parameters
    ----------
    published : bool, default False
        Use the model of Buonanno et al. (2021): naive Bayes on six area ratios of the uncropped picture, each in ten
        equal bins up to a percentile.
    **settings
        Passed to `DocumentReader`.

    Returns
    -------
    Preset
        A `DocumentReader` and a `BayesFusion`.
    """
    return preset_for(DocumentReader(**settings), published)


def leaves(organs: Sequence[str] = (), *, published: bool = False, **settings: Any) -> Preset:
    """Return a reader and a fusion for naming species from single leaves on a plain background.

    Parameters
    ----------
    organs : sequence of str, default ()
        Further close-ups in each sample, such as "bark".
    published : bool, default False
        Use the model of Coquin et al. (2020): a random forest for each source, combined by the rule DPCR.
    **settings
        Passed to `LeafReader`.

    Returns
    -------
    Preset
        A `LeafReader`, and a `BayesFusion` or, if `published`, a `BeliefFusion`.

    Examples
    --------
    >>> reader, fusion = leaves(["bark"])
    >>> reader.parts, list(fusion.sources)
    (('leaf', 'bark'), ['shape', 'margin', 'base_apex', 'texture', 'bark'])
    """
    return preset_for(LeafReader(organs, **settings), published)


def plants(organs: Sequence[str] = ("leaf", "bark"), **settings: Any) -> Preset:
    """Return a reader and a fusion for naming species from field photographs. Needs the extra `embeddings`.

    Parameters
    ----------
    organs : sequence of str, default ("leaf", "bark")
        The pictures in each sample.
    **settings
        Passed to `PlantReader`.

    Returns
    -------
    Preset
        A `PlantReader`, and a `BayesFusion` that can reject pictures of unknown classes.
    """
    return preset_for(PlantReader(organs, **settings), published=False)


def preset_for(reader: ImageReader, published: bool) -> Preset:
    """Pair a reader with a fusion that declares each of its sources."""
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
