"""Rebuild the reader that a fusion was fitted with."""

from typing import Any

from sklearn.base import BaseEstimator

from consilience.detectors.documents.barcodes import ScharrBarcodes
from consilience.detectors.documents.faces import YOLOv3, YuNet
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.documents.reader import DocumentReader
from consilience.detectors.documents.text import EAST, PPOCR
from consilience.detectors.embeddings import DEFAULT_SHA256
from consilience.detectors.leaves.plants import PlantReader
from consilience.detectors.leaves.reader import LeafReader
from consilience.detectors.reader import ImageReader
from consilience.detectors.weights import Folder

_KNOWN: dict[str, Any] = {
    own.__name__: own for own in (DocumentReader, LeafReader, PlantReader, YuNet, YOLOv3, PPOCR, EAST, ScharrBarcodes)
}


def reader_of(fusion: BaseEstimator, *, models: Folder = None) -> ImageReader:
    """Rebuild the reader whose table a fusion was fitted on.

    Parameters
    ----------
    fusion : BayesFusion or BeliefFusion
        A fusion that was fitted on the table of a built-in reader.
    models : path, optional
        The folder of weights, as for the reader.

    Returns
    -------
    ImageReader
        A reader with the recorded settings and detectors.
    """
    if not (record := getattr(fusion, "reader_", None)):
        raise ValueError("This fusion was not fitted on a table from an image reader.")
    if "name" not in record:
        raise ValueError(
            "This fusion was fitted on a table that had been joined or saved, which keeps only a mark of its reader. "
            "Make the same reader again; on the command line, name it with --read."
        )
    reader = _built(record)
    return reader.set_params(models=models) if "models" in reader.get_params() else reader


def _built(record: dict[str, Any]) -> Any:
    if record["name"] == "Embedder":
        return None if record["sha256"] == DEFAULT_SHA256 else record["file"]
    if (cls := _KNOWN.get(record["name"])) is None:
        raise ValueError(
            f"The model was fitted with {record['name']}, which is not part of consilience. Make the same reader "
            "again in Python; on the command line, name it with --read FILE.py:NAME."
        )
    settings = {
        name: _built(value) if isinstance(value, dict) else tuple(value) if isinstance(value, list) else value
        for name, value in record.items()
        if name not in ("name", "version", "file", "sha256")
    }
    if issubclass(cls, OnnxDetector) and not (cls.published and cls.published.sha256 == record["sha256"]):
        settings["weights"] = record["file"]
    return cls(**settings)
