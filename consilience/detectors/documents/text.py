"""Text detectors. They find where text is, and read none of it."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.core.wording import require_choice
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.images import Pixels
from consilience.detectors.weights import Published

# The network marks shrunken text regions. Each is grown back by this factor times its area over its perimeter.
_SHRINKAGE = 1.6
_INK, _THINNEST = 0.3, 2
_IMAGENET_MEAN = np.array([123.68, 116.78, 103.94])
# The stride of EAST's output, in pixels. Neighbouring cells agree if their boxes' corners are within half a stride.
_CELL = 4

Layout = Literal["trbl", "tblr"]


@dataclass(frozen=True)
class PPOCR(OnnxDetector):
    """PaddleOCR's text detector. The default weights are version 4, as published by RapidOCR in ONNX.

    Parameters
    ----------
    weights : path, optional
        An ONNX file to use instead of the published one.
    models : path, optional
        The folder of weights, by default that in CONSILIENCE_MODELS. Without either, the file is downloaded.
    threshold : float, default 0.5
        The least mean probability of a text region.
    side : int, default 640
        The image is resized to about this longer side, in pixels.
    mean, deviation : tuple of three floats, default (0.5, 0.5, 0.5)
        The normalisation of the blue, green and red channels, on a scale of 0 to 1.
    """

    published: ClassVar[Published] = Published(
        "SWHL/RapidOCR",
        "PP-OCRv4/ch_PP-OCRv4_det_infer.onnx",
        "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9",
        "1cfba2e90fc938db55889873735088de210cc173",
    )
    _: KW_ONLY
    threshold: float = 0.5
    side: int = 640
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    deviation: tuple[float, float, float] = (0.5, 0.5, 0.5)

    def _detect(self, image: Pixels) -> Boxes:
        given, scale = self._stretched(image, self.side)
        mean, deviation = 255 * np.array([self.mean, self.deviation], dtype=np.float32)
        (output,) = self._run((given[..., ::-1] - mean) / deviation).values()
        probability = output.reshape(given.shape[:2])
        count, regions = cv2.connectedComponents((probability > _INK).astype(np.uint8))
        means = np.bincount(regions.ravel(), probability.ravel(), count) / np.bincount(regions.ravel()).clip(1)
        corners, scores = [], []
        for outline in cv2.findContours((regions > 0).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            centre, (width, height), angle = cv2.minAreaRect(outline)
            score = means[regions[outline[0, 0, 1], outline[0, 0, 0]]]
            if score >= self.threshold and min(width, height) >= _THINNEST:
                growth = _SHRINKAGE * width * height / (width + height)
                corners.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)) + 0.5)
                scores.append(score)
        return Boxes(np.array(corners), np.array(scores)).moved(scale)


@dataclass(frozen=True)
class EAST(OnnxDetector):
    """The EAST text detector of Zhou et al., from your own ONNX file, with channels first or last.

    Parameters
    ----------
    weights : path
        The ONNX file. It is required.
    models : path, optional
        A folder in which to look for `weights`, by default that in CONSILIENCE_MODELS.
    threshold : float, default 0.8
        The least score of a text box.
    overlap : float, default 0.2
        The intersection over union above which non-maximum suppression drops a box.
    side : int, default 640
        The image is resized to about this longer side, in pixels.
    subtract_mean : bool, default False
        Subtract ImageNet's mean colour first, for a graph that does not do so itself.
    layout : {"trbl", "tblr"}, optional
        The order of the distances to a box's top, right, bottom and left. The original has "trbl" and takes colours
        from 0 to 255. The common PyTorch port has "tblr" and takes them from -1 to 1. By default the network is run on
        a test image, and the convention under which neighbouring cells agree best is used.
    """

    _: KW_ONLY
    threshold: float = 0.8
    overlap: float = 0.2
    side: int = 640
    subtract_mean: bool = False
    layout: Layout | None = None

    def __post_init__(self) -> None:
        require_choice(self.layout, (*get_args(Layout), None), "layout")

    def _detect(self, image: Pixels) -> Boxes:
        given, scale = self._stretched(image, self.side)
        layout, centred = self._convention
        scores, geometry = self._maps(given, centred)
        text = scores >= self.threshold
        return Boxes(_corners(geometry, layout)[text], scores[text]).suppressed(self.overlap).moved(scale)

    @cached_property
    def _convention(self) -> tuple[Layout, bool]:
        """Return the layout, and whether the colours run from -1 to 1. A tie goes to the more common pair."""
        if self.layout is not None:
            return self.layout, self.layout == "tblr" and not self.subtract_mean
        page = np.full((320, 320, 3), 235, np.uint8)
        for line, words in enumerate(["NAME  Date", "Card  2468", "valid  CITY"]):
            cv2.putText(page, words, (24, 80 + 90 * line), cv2.FONT_HERSHEY_SIMPLEX, 1.3, (20, 20, 20), 3, cv2.LINE_AA)
        given = self._stretched(page, len(page))[0]
        maps = {centred: self._maps(given, centred) for centred in {False, not self.subtract_mean}}

        def agreeing(way: tuple[Layout, bool]) -> int:
            scores, geometry = maps[way[1]]
            corners = np.where((scores >= self.threshold)[..., None, None], _corners(geometry, way[0]), np.nan)
            steps = (np.linalg.norm(np.diff(corners, axis=axis), axis=-1).mean(axis=-1) for axis in (0, 1))
            return sum(int((step < _CELL / 2).sum()) for step in steps)

        ways: list[tuple[Layout, bool]] = [("trbl", False), ("tblr", True), ("tblr", False), ("trbl", True)]
        return max((way for way in ways if way[1] in maps), key=agreeing)

    def _maps(self, given: Pixels, centred: bool) -> tuple[Floats, Floats]:
        """Return each cell's score, and its four distances and angle."""
        grid = given.shape[0] // _CELL, given.shape[1] // _CELL
        colours = given / 127.5 - 1 if centred else given - _IMAGENET_MEAN * self.subtract_mean
        scores, geometry = sorted(self._run(colours).values(), key=np.size)
        return scores.reshape(grid), geometry[0] if geometry.shape[1:3] == grid else geometry[0].transpose(1, 2, 0)


def _corners(geometry: Floats, layout: Layout) -> Floats:
    """Return the (rows, columns, 4, 2) corners of each cell's box."""
    *distances, angle = np.moveaxis(geometry, -1, 0)[..., None]
    top, right, bottom, left = (distances[layout.index(side)] for side in "trbl")
    # The unit vectors along the line of text, and down from it.
    along, down = np.dstack([np.cos(angle), -np.sin(angle)]), np.dstack([np.sin(angle), np.cos(angle)])
    places = _CELL * np.indices(geometry.shape[:2])[::-1].transpose(1, 2, 0)
    steps = [(-left, -top), (right, -top), (right, bottom), (-left, bottom)]
    return np.stack([places + x * along + y * down for x, y in steps], axis=2)
