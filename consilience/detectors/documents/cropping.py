"""Crop a scan or a photograph to the page."""

from functools import cached_property

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes, Detector
from consilience.detectors.documents.margins import by_edges, is_scanned, trimmed
from consilience.detectors.documents.orientation import faces_in_any_turn
from consilience.detectors.documents.page import find_page
from consilience.detectors.documents.perspective import WHOLE, flattened
from consilience.detectors.images import ImageError, Pixels, clockwise, shrunk

_LARGEST_SIDE = 1280
# A page that covers this fraction of the picture is not cropped.
_FILLS = 0.97


class View:
    """A picture with its `text`, its `faces` in any orientation, and the quarter `turns` that put the best upright."""

    def __init__(self, image: Pixels, face: Detector, text: Detector) -> None:
        self.image, self._text = shrunk(image, _LARGEST_SIDE), text
        self.faces, self.turns = faces_in_any_turn(self.image, face)

    @cached_property
    def text(self) -> Boxes:
        return self._text.detect(self.image)


def cropped(image: Pixels, face: Detector, text: Detector) -> tuple[View, Floats]:
    """Return a view of the page, and its corners as fractions of the picture's width and height.

    Any plain background is removed first. What remains may still be a desk, or a sheet of paper with a card on it.
    """
    outer = WHOLE
    if (edges := by_edges(image)) is not None:
        image, outer = flattened(image, edges), clockwise(edges) / image.shape[1::-1]
    view = View(image, face, text)
    found = find_page(view.image, view.text, view.faces)
    if found is None and edges is None and not is_scanned(image):
        raise ImageError("no page was found in it: show the whole document, with its four edges")
    inner = WHOLE if found is None else clockwise(found) / view.image.shape[1::-1]
    cut = cv2.contourArea(inner.clip(0, 1).astype(np.float32)) < _FILLS
    page = trimmed(flattened(image, inner * image.shape[1::-1]) if cut else image)
    corners = cv2.perspectiveTransform(inner[None], cv2.getPerspectiveTransform(WHOLE, outer.astype(np.float32)))[0]
    return view if page is image else View(page, face, text), corners
