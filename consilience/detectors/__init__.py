"""Readers that turn images of identity documents, leaves and bark into tables of sources."""

from consilience.core.extras import needing

with needing("vision"):
    from consilience.detectors.documents.barcodes import ScharrBarcodes
    from consilience.detectors.documents.boxes import Boxes, Detector
    from consilience.detectors.documents.faces import YOLOv3, YuNet
    from consilience.detectors.documents.reader import DocumentReader
    from consilience.detectors.documents.text import EAST, PPOCR
    from consilience.detectors.images import MAX_PIXELS, ImageError
    from consilience.detectors.leaves.plants import PlantReader
    from consilience.detectors.leaves.reader import LeafReader
    from consilience.detectors.reader import ImageReader
    from consilience.detectors.recorded import reader_of

__all__ = [
    "EAST",
    "MAX_PIXELS",
    "PPOCR",
    "Boxes",
    "Detector",
    "DocumentReader",
    "ImageError",
    "ImageReader",
    "LeafReader",
    "PlantReader",
    "ScharrBarcodes",
    "YOLOv3",
    "YuNet",
    "reader_of",
]
