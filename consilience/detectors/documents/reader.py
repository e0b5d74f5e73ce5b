"""The reader for identity documents."""

from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.barcodes import ScharrBarcodes
from consilience.detectors.documents.boxes import Boxes, Detector
from consilience.detectors.documents.cropping import View, cropped
from consilience.detectors.documents.faces import YuNet
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.documents.orientation import turned, turns_by_text, zone_lines
from consilience.detectors.documents.perspective import WHOLE
from consilience.detectors.documents.text import PPOCR
from consilience.detectors.images import ImageError, ImageLike, Pixels, read_image
from consilience.detectors.reader import ImageReader, Seen
from consilience.detectors.weights import Folder

# Raise this when the meaning of a measurement changes. A better crop does not need a new version.
_VERSION = 1
_GRID = 6, 4
_VECTORS = {"text_map": 24, "layout": 13}
_COLOURS = {"text": (0, 114, 178), "face": (0, 158, 115), "barcode": (213, 94, 0)}


class Page(NamedTuple):
    """One side of a document, cropped and upright, with its detections and its `corners` in the original picture."""

    image: Pixels
    face: Boxes
    text: Boxes
    barcode: Boxes
    corners: Floats


class DocumentReader(ImageReader):
    """Measure the layout of the front and back of a document. No text is read, and no barcode is decoded.

    The sources `face_front`, `text_front` and `barcode_front`, and the same for the back, are the fractions of the page
    covered by the largest face, by the bounding box of all text, and by all barcodes. A value is 0 if nothing is found,
    and missing if there is no image. The further sources are:

    - `mrz_front` and `mrz_back`, the number of lines in a machine-readable zone;
    - `face_x` and `face_y`, the centre of the face on the front, and the front's `aspect` ratio;
    - `text_map`, the fraction of text in each of 6 x 4 cells of the front;
    - `layout`, the positions, sizes and counts of the front's faces and text lines.

    Parameters
    ----------
    face, text, barcode : Detector, optional
        The defaults are `YuNet()`, `PPOCR()` and `ScharrBarcodes()`.
    models : path, optional
        The folder of weights, by default that in CONSILIENCE_MODELS. Without either, the weights are downloaded.
    ratios_only : bool, default False
        Give only the six area ratios, as in Buonanno et al. (2021).
    crop : bool, default True
        Find the page and measure that. If False, the whole picture is measured, as in that publication.
    n_jobs : int, default -1
        The number of images read in parallel. -1 uses every core.
    progress : bool, default False
        Show a progress bar on standard error.
    """

    def __init__(
        self,
        *,
        face: Detector | None = None,
        text: Detector | None = None,
        barcode: Detector | None = None,
        models: Folder = None,
        ratios_only: bool = False,
        crop: bool = True,
        n_jobs: int | None = -1,
        progress: bool = False,
    ) -> None:
        self.face = face
        self.text = text
        self.barcode = barcode
        self.models = models
        self.ratios_only = ratios_only
        self.crop = crop
        self.n_jobs = n_jobs
        self.progress = progress

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of a sample's images: "front" and "back"."""
        return "front", "back"

    def detect(self, image: ImageLike) -> Page:
        """Find the page in one image, and run the detectors on it.

        Parameters
        ----------
        image : path, array or PIL.Image.Image
            One side of a document. If no page is found, an `ImageError` is raised.

        Returns
        -------
        Page
            A named tuple. `image` is the page, cropped and upright. `face`, `text` and `barcode` are `Boxes` in its
            pixels. `corners`, of shape (4, 2), locates the page in the given image, as fractions of its width and
            height.
        """
        return self._page(read_image(image))

    def _detectors(self) -> dict[str, Detector]:
        given = {
            "face": self.face or YuNet(),
            "text": self.text or PPOCR(),
            "barcode": self.barcode or ScharrBarcodes(),
        }
        for name, own in given.items():
            if isinstance(own, type) or not isinstance(own, Detector):
                raise TypeError(f"{name} is {own!r}. Give an object with the methods detect(image) and identity().")
            if isinstance(own, OnnxDetector) and own.models is None:
                given[name] = replace(own, models=self.models)
        return given

    def _settings(self) -> dict[str, Any]:
        detectors = {name: detector.identity() for name, detector in self._detectors().items()}
        settings = {"version": _VERSION, "ratios_only": bool(self.ratios_only), **detectors}
        return settings if self.crop else settings | {"crop": False}

    def _columns(self, part: str) -> list[str]:
        names = [f"{name}_{part}" for name in ("face", "text", "barcode", "mrz")]
        if part == "front":
            names += ["face_x", "face_y", "aspect"]
            names += [f"{name}.{field + 1}" for name, size in _VECTORS.items() for field in range(size)]
        return names[:3] if self.ratios_only else names

    def _page(self, image: Pixels) -> Page:
        face, text, barcode = self._detectors().values()
        view, corners = cropped(image, face, text) if self.crop else (View(image, face, text), WHOLE)
        turns = turns_by_text(view.text, view.image.shape) if view.turns is None else view.turns
        image = turned(view.image, turns)
        lines = text.detect(image) if turns else view.text
        return Page(image, face.detect(image), lines, barcode.detect(image), corners)

    def _measure(self, image: Pixels, part: str) -> Seen:
        page = self._page(image)
        # The back of a document may well be blank.
        if self.crop and part == "front" and not any(map(len, (page.face, page.text, page.barcode))):
            raise ImageError("no page was found in it: it shows no text, face or barcode")
        return Seen(_values(page)[: len(self._columns(part))], lambda: _drawn(page))


def _values(page: Page) -> list[Any]:
    shape = page.image.shape
    ratios = [boxes.covered(shape) for boxes in (page.face.largest(), page.text.enclosing(), page.barcode)]
    face, text = (boxes.moved(1 / np.array(shape[1::-1])) for boxes in (page.face.largest(), page.text))
    centre = face.centres[0] if len(face) else (np.nan, np.nan)
    return [*ratios, zone_lines(text), *centre, shape[1] / shape[0], *_layout(page, face, text)]


def _drawn(page: Page) -> Pixels:
    picture = page.image.copy()
    for name, colour in _COLOURS.items():
        corners = getattr(page, name).corners.round().astype(np.int32)
        cv2.polylines(picture, list(corners), True, colour, 1 + max(picture.shape) // 500, cv2.LINE_AA)
    return picture


def _layout(page: Page, face: Boxes, text: Boxes) -> Floats:
    """Return the `text_map` followed by the `layout`. `face` and `text` are in fractions of the page's size."""
    height, width = page.image.shape[:2]
    cells = cv2.resize(page.text.mask(page.image.shape).astype(np.float32), _GRID, interpolation=cv2.INTER_AREA)
    # The face's horizontal position is its distance from the centre, so that left and right are equivalent.
    place = [*np.abs(face.centres[0] - (0.5, 0)), face.extents[0, 1]] if len(face) else [0, 0.5, 0]
    sizes = np.quantile(text.extents, [0.5, 0.9], axis=0) if len(text) else np.zeros(4)
    counts = [min(len(page.face), 2), bool(len(face)), zone_lines(text), np.log1p(len(text))]
    return np.concatenate(
        [cells.ravel(), place, np.sqrt(sizes).ravel(), counts, [np.log(width / height), cells.mean()]]
    )
